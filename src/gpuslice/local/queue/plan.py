"""The plan: which waiters start now and where, and why the others do not. It changes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from itertools import chain, zip_longest

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.ledger.states import NodeState
from gpuslice.core.model.grants import Grant, Grants, charge
from gpuslice.core.model.quotas import Charge
from gpuslice.core.model.requests import Numa, PodRequest, Role
from gpuslice.core.model.sizes import growth, size_of, sized
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import POLICIES, FirstFit, Policy
from gpuslice.core.refusals.wording import explain
from gpuslice.local.machine import Machine
from gpuslice.local.queue.caps import Cap, Caps, read_caps
from gpuslice.local.queue.fastest import Fastest, Rivals
from gpuslice.local.queue.holds import Hold, Leaver, hold_for, with_grants, with_holds
from gpuslice.local.store.homes import last_turns
from gpuslice.local.store.marks import user_bits
from gpuslice.local.store.records import Run, Wish, user_name
from gpuslice.local.store.state import State

_GROWTH = "+"
_FOLLOWED_SECONDS = 30


class Turn(Struct, frozen=True):
    run: Run
    grants: Grants  # if it starts now
    why_not: Callable[[], str]  # worked out only for those who ask
    hold: Hold | None = None

    def reason(self) -> str:
        if not (self.hold and self.hold.grants):
            return self.why_not()
        indexes = sorted(grant.index for grant in self.hold.grants)
        cards = f"card{'s' * (len(indexes) > 1)} {', '.join(map(str, indexes))}"
        return f"{self.why_not()} Room is held for it on {cards}."


def current_plan(state: State, machine: Machine, now: float) -> list[Turn]:
    if all(run.record.grants for run in machine.runs):
        return []
    return plan(machine, last_turns(state.folder), read_caps(), now)


def plan(machine: Machine, turns: Mapping[int, float], caps: Caps, now: float) -> list[Turn]:
    """A turn for each waiter, in the queue's order."""
    found = _plan(machine, turns, caps, now)
    return [turn for turn in found if not turn.run.key.endswith(_GROWTH)]


def growth_turn(state: State, machine: Machine, run: Run, now: float) -> Turn:
    """Of a running job that wants more. Its grants are only the difference."""
    found = _plan(machine, last_turns(state.folder), read_caps(), now)
    return next(turn for turn in found if turn.run.key == run.key + _GROWTH)


def _growth(run: Run, now: float) -> Run | None:
    """The waiter that stands for a job's growth, for as long as some process sees that through."""
    job, grants = run.record.job, run.record.grants
    if not (job and grants and (resize := job.resize)) or size_of(grants).covers(resize.wanted):
        return None
    if abs(now - resize.followed) > _FOLLOWED_SECONDS:
        return None
    more = growth(grants, resize.wanted)[0]
    wish = Wish(
        cards=len(grants),
        memory_mib=more.memory_mib,
        compute=more.compute,
        numa=Numa.NONE,
        policy="first-fit",
        uuids=tuple(grant.uuid for grant in grants),
        role=Role.GROWTH,
    )
    record = replace(run.record, turn=resize.turn, grants=(), job=replace(job, wish=wish))
    return replace(run, key=run.key + _GROWTH, record=record, since=resize.asked)


def _plan(machine: Machine, turns: Mapping[int, float], caps: Caps, now: float) -> list[Turn]:
    growths = filter(None, (_growth(run, now) for run in machine.runs))
    queue = in_turns([*(run for run in machine.runs if not run.record.grants), *growths], turns)
    rivals = Rivals(machine, now)

    def attempt(default: Policy) -> list[Turn]:
        return _Pass(machine, caps, now, default).through(queue)

    def started(found: list[Turn]) -> set[str]:
        return {turn.run.key for turn in found if turn.grants}

    best = attempt(Fastest(rivals, ()))
    if not started(best) or all(turn.grants or turn.run.stopped for turn in best):
        return best
    # Speed must keep no waiter out: stay off the cards that they are nearest to, or else pack.
    blocked = [turn.run for turn in best if not turn.grants]
    wanted = _Pass(machine, caps, now, FirstFit()).cards_wanted_by(blocked)
    if started(careful := attempt(Fastest(rivals, wanted))) >= started(best):
        best = careful
    packed = attempt(Fastest(None, wanted))
    return packed if started(packed) > started(best) else best


def in_turns(waiters: Iterable[Run], turns: Mapping[int, float]) -> list[Run]:
    """One job of each user in turn, from the user whose turn is longest ago. Stopped ones last."""
    by_user: dict[int, list[Run]] = defaultdict(list)
    stopped: list[Run] = []
    for run in sorted(waiters, key=lambda run: (run.since, run.record.turn)):
        (stopped if run.stopped else by_user[run.uid]).append(run)
    # One user's own order rests on a count, since clocks are coarse and can be set back.
    lines = [
        sorted(by_user[uid], key=lambda run: run.record.turn)
        for uid in sorted(by_user, key=lambda uid: turns.get(uid, 0))
    ]
    return [*filter(None, chain.from_iterable(zip_longest(*lines))), *stopped]


class _Pass:
    """Goes through the queue once, booking for those that fit and holding room for the others."""

    def __init__(self, machine: Machine, caps: Caps, now: float, default: Policy) -> None:
        self._machine, self._caps, self._now, self._default = machine, caps, now, default
        self._node = machine.node_state()
        self._holds: list[Hold] = []
        self._leavers = [
            Leaver(run.since + job.wish.seconds, run.record.grants)
            for run in machine.runs
            if run.record.grants and (job := run.record.job) and job.wish.seconds
        ]
        self._held: dict[int, list[Grants]] = {}  # by user: booked, or held for it
        self._rebates: dict[int, Charge] = defaultdict(Charge)  # on the growths among those
        self._at_cap: set[int] = set()
        # A queue repeats the same few wishes, and nothing changes until one starts or holds.
        self._refused: dict[tuple[int, Wish], Turn] = {}

    def through(self, queue: Iterable[Run]) -> list[Turn]:
        return [self._turn(run) for run in queue]

    def cards_wanted_by(self, waiters: Iterable[Run]) -> Collection[str]:
        turns = self.through(waiters)
        return {g.uuid for t in turns for g in (t.hold.grants if t.hold else t.grants)}

    def _turn(self, run: Run) -> Turn:
        if run.stopped:
            return Turn(run, (), lambda: "It is stopped, and is passed over until it continues.")
        if (job := run.record.job) is None:
            return self._turn_of_first_release(run)
        if run.uid in self._at_cap:
            return Turn(run, (), partial(self._cap_reason, run.uid))
        if same := self._refused.get((run.uid, job.wish)):
            return replace(same, run=run)

        pod, cap = job.wish.pod("It"), self._caps.of(run.uid)
        held = self._held_by(run.uid)
        cards = self._machine.node.cards
        total = Charge().plus(self._rebates[run.uid].plus(self._overcharge(run)), -1)
        for grants in held:
            total = total.plus(charge(grants, cards))
        capped = replace(pod, allowances=cap.allowances(total))
        jobs = sum(all(grant.role is not Role.GROWTH for grant in each) for each in held)
        over_jobs = cap.jobs is not None and jobs >= cap.jobs and job.wish.role is not Role.GROWTH
        if over_jobs or (capped.allowances and not place([self._node.idle()], capped, FirstFit())):
            self._at_cap.add(run.uid)  # or its later, smaller jobs would keep it there
            return Turn(run, (), partial(self._cap_reason, run.uid))

        ends = self._now + (job.wish.seconds or math.inf)
        in_the_way = [hold for hold in self._holds if not hold.admits(ends)]
        if grants := self._placed(job.wish, capped, with_holds(self._node, in_the_way)):
            self._node = with_grants(self._node, grants)
            self._leavers += [Leaver(ends, grants)] if job.wish.seconds else []
            self._take(run, grants)
            return Turn(run, grants, lambda: "It has room, and is about to start.")

        reason = cache(partial(_why_not, capped, self._node, in_the_way))
        if hold := hold_for(run, capped, self._node, self._holds, self._leavers):
            self._holds.append(hold)
            self._take(run, hold.grants)
            return Turn(run, (), reason, hold)
        return self._refused.setdefault((run.uid, job.wish), Turn(run, (), reason))

    def _placed(self, wish: Wish, pod: PodRequest, node: NodeState) -> Grants:
        policy = POLICIES.get(wish.policy, self._default)
        near = replace(pod, filter=replace(pod.filter, exclude_uuids=wish.far))
        for each in (near, pod) if wish.far and wish.numa is Numa.PREFER else (pod,):
            if placement := place([node], each, policy):
                return placement.grants
        return ()

    def _turn_of_first_release(self, run: Run) -> Turn:
        """It books for itself, and says only which cards would do. So it holds them all."""
        grants = tuple(
            Grant(container="It", uuid=card.uuid, index=card.index, memory_mib=0, whole=True)
            for card in self._machine.node.cards
            if card.uuid in run.record.wanted and self._caps.of(run.uid) == Cap()
        )
        self._holds.append(hold := Hold(run, grants, math.inf))
        # With all of them free it is due, and like any other lapses if it does not start.
        in_use = {state.card.uuid for state in self._node.cards if state.booked.tenants}
        due = () if in_use & set(run.record.wanted) else grants
        return Turn(run, due, lambda: "An earlier release of gpuslice has queued it.", hold)

    def _held_by(self, uid: int) -> list[Grants]:
        if uid not in self._held:
            runs, elsewhere = self._machine.runs, self._machine.elsewhere
            own = [run.record.grants for run in runs if run.uid == uid and run.record.grants]
            own += [grants for (user, _), grants in elsewhere.items() if user == user_bits(uid)]
            self._held[uid] = own
        return self._held[uid]

    def _overcharge(self, run: Run) -> Charge:
        """A part of a card is the larger of two parts, so growth may cost less than it asks for."""
        job, cards = run.record.job, self._machine.node.cards
        if not (job and job.resize and job.wish.role is Role.GROWTH):
            return Charge()
        own = next(e.record.grants for e in self._machine.runs if e.key + _GROWTH == run.key)
        apart = charge(own, cards).plus(charge(growth(own, job.resize.wanted), cards))
        return apart.plus(charge(sized(own, size_of(own) | job.resize.wanted), cards), -1)

    def _take(self, run: Run, grants: Grants) -> None:
        self._held[run.uid].append(grants)
        self._rebates[run.uid] = self._rebates[run.uid].plus(self._overcharge(run))
        self._refused.clear()

    def _cap_reason(self, uid: int) -> str:
        cap = self._caps.of(uid).describe()
        return f"{user_name(uid)} may book {cap} at once, and other jobs of theirs come first."


def _why_not(pod: PodRequest, node: NodeState, holds: list[Hold]) -> str:
    if not place([node], uncapped := replace(pod, allowances=()), FirstFit()):
        return explain("It", uncapped, [node])
    if not (placement := place([node], pod, FirstFit())):
        return "The cards that have room for it would take its user past their cap."
    uuids = {grant.uuid for grant in placement.grants}
    first = next(h.run for h in holds if any(grant.uuid in uuids for grant in h.grants))
    return f"It wants {pod.requests[0].describe()}, and its room is held for job {first.label}."
