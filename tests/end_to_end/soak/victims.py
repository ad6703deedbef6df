"""Every preemption of the run, judged at its end by sums that share no code with gpuslice."""

import json
import time
from collections import Counter
from dataclasses import dataclass

from tests.end_to_end.api import ASSIGNMENT, CARD_TABLE

KEPT_ROOM = "scheduler.gpuslice.io/kept-room"
# The scheduler reserves room before we see a pod bound, and hears of an end after we may have.
_LAG_SECONDS = 3


@dataclass
class _Stay:
    priority: int
    mib: Counter
    first_seen: float
    last_seen: float


def is_preempted(pod):
    reasons = (each.get("reason") for each in pod["status"].get("conditions", ()))
    return "PreemptionByScheduler" in reasons


class Preemptions:
    def __init__(self):
        self.victims = set()
        self.notes = {}  # by their text
        self._stays = {}  # of bound pods by UID, and of kept room by its note

    def see(self, pods):
        now = time.time()
        for uid, pod in pods.items():
            annotations = pod["metadata"].get("annotations", {})
            if is_preempted(pod):
                self.victims.add(uid)
            text = annotations.get(ASSIGNMENT if "nodeName" in pod["spec"] else KEPT_ROOM)
            if not text:
                continue
            record, mib = json.loads(text), Counter()
            for grant in record["grants"]:
                mib[grant["uuid"]] += grant["memory_mib"]
            key = uid if "nodeName" in pod["spec"] else text
            stay = self._stays.setdefault(key, _Stay(pod["spec"]["priority"], mib, now, now))
            stay.last_seen = now
            if key == text:
                self.notes[text] = record

    def needless(self):
        """The victims that outranked their preemptor, or beside which it would have had room."""
        found = []
        for text, note in self.notes.items():
            wanted, at = self._stays[text], note["since"]
            others = [
                stay.mib
                for key, stay in self._stays.items()
                if stay.first_seen - _LAG_SECONDS <= at + 1 and at <= stay.last_seen + _LAG_SECONDS
                if key not in note["awaited"] and note["uid"] not in key
            ]
            for uid in self.victims.intersection(note.get("victims", ())):
                victim = self._stays[uid]
                total = sum(others, wanted.mib + victim.mib)
                had_room = all(total[card] <= CARD_TABLE[card][1] for card in wanted.mib)
                if had_room or victim.priority >= wanted.priority:
                    found.append((uid, note))
        return found
