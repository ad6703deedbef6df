"""Every preemption of the run, judged at its end by sums that share no code with gpuslice."""

import json
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.end_to_end.api import ASSIGNMENT, CARD_TABLE

KEPT_ROOM = "scheduler.gpuslice.io/kept-room"
ORDER = "scheduler.gpuslice.io/resize"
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


def _booked(annotations):
    """On each card. A new size is booked from the scheduler's order on."""
    assignment, order = (
        json.loads(annotations[ASSIGNMENT]),
        json.loads(annotations.get(ORDER, "{}")),
    )
    is_open = order.get("serial", 0) > assignment.get("resized", {}).get("serial", 0)
    return _on_cards(assignment, order["kept"]["memory_mib"] if is_open else 0)


def _on_cards(record, least=0):
    mib = Counter()
    for grant in record["grants"]:
        mib[grant["uuid"]] += max(least, grant["memory_mib"])
    return mib


class Preemptions:
    def __init__(self):
        self.victims = set()
        self.notes = {}  # by their text
        # Of bound pods by UID, with one for each size, and of kept room by its note.
        self._stays = defaultdict(list)

    def see(self, pods):
        now = time.time()
        for uid, pod in pods.items():
            annotations, priority = pod["metadata"].get("annotations", {}), pod["spec"]["priority"]
            if is_preempted(pod):
                self.victims.add(uid)
            if "nodeName" in pod["spec"] and ASSIGNMENT in annotations:
                self._note(uid, _Stay(priority, _booked(annotations), now, now))
            if text := annotations.get(KEPT_ROOM):
                self.notes[text] = json.loads(text)
                self._note(text, _Stay(priority, _on_cards(self.notes[text]), now, now))

    def _note(self, key, stay):
        stays = self._stays[key]
        if stays:
            stays[-1].last_seen = stay.last_seen  # it changed at some time before this
        if not stays or stays[-1].mib != stay.mib:
            stays.append(stay)

    def _most_at(self, key, at):
        mib = Counter()
        for stay in self._stays[key]:
            if stay.first_seen - _LAG_SECONDS <= at + 1 and at <= stay.last_seen + _LAG_SECONDS:
                mib |= stay.mib
        return mib

    def needless(self):
        """The victims that outranked their preemptor, or beside which it would have had room."""
        found = []
        for text, note in self.notes.items():
            (wanted,), at = self._stays[text], note["since"]
            others = [
                self._most_at(key, at)
                for key in self._stays
                if key not in note["awaited"] and note["uid"] not in key
            ]
            for uid in self.victims.intersection(note.get("victims", ())):
                victim = self._stays[uid][-1]
                total = sum(others, wanted.mib + (victim.mib | self._most_at(uid, at)))
                had_room = all(total[card] <= CARD_TABLE[card][1] for card in wanted.mib)
                if had_room or victim.priority >= wanted.priority:
                    found.append((uid, note))
        return found
