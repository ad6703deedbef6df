"""Which containers of a pod use which requests of its claims."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuslice.core.model.errors import InputError
from gpuslice.dialects import hami, native
from gpuslice.dialects.dra.specs import Reading
from gpuslice.kube.annotations import Asked, Claimed
from gpuslice.kube.claims import DRIVER
from gpuslice.kube.objects import Pod


def claimed_by(pod: Pod, readings: Mapping[str, Reading]) -> Claimed:
    """`readings` has its claims for cards, by its own names for them. Raises InputError."""
    users = _users(pod, readings)
    for claim, reading in readings.items():
        if unused := [name for name in reading.requests if (claim, name) not in users]:
            raise InputError(
                f"no container uses the request {unused[0]} of its claim {claim}; list the claim "
                "under a container's resources.claims"
            )
    wanted = [(key[0], readings[key[0]].requests[key[1]], tuple(by)) for key, by in users.items()]
    for claim, each, _ in wanted:
        _check_isolation(pod.metadata.annotations, claim, each.asked)
    return Claimed(
        uid=pod.metadata.uid,
        requests=tuple(replace(w.asked, claim=claim, containers=by) for claim, w, by in wanted),
        selectors=tuple((by[0], *each) for _, w, by in wanted for each in w.selectors),
        alike=tuple(
            (attribute, tuple(users[claim, name][0] for name in names))
            for claim, reading in readings.items()
            for attribute, names in reading.alike
        ),
    )


def _check_isolation(annotations: Mapping[str, str], claim: str, asked: Asked) -> None:
    """Checked here, where only pending pods come, so that a bound pod keeps its booking."""
    wishes = {
        native.ISOLATION: native.wants_mig(annotations),
        hami.MODE: hami.wants_mig(annotations),
    }
    subject = f"the request {asked.request} of its claim {claim}"
    for key, wants_mig in wishes.items():
        if wants_mig and not asked.mig:
            raise InputError(
                f"{key} asks for MIG, but {subject} does not; give the request the selector "
                f"device.attributes['{DRIVER}'].type == 'mig', or remove the annotation"
            )
        if wants_mig is False and asked.mig:
            raise InputError(
                f"{key} asks for the limiter, but {subject} selects MIG instances; remove the "
                "annotation, or select type == 'gpu' in the place of type == 'mig'"
            )


def _users(pod: Pod, readings: Mapping[str, Reading]) -> dict[tuple[str, str], list[str]]:
    """The containers of each claim and request, in the order in which they start."""
    users: dict[tuple[str, str], list[str]] = {}
    for container, _ in pod.containers():
        used: dict[tuple[str, str], None] = {}
        for use in container.resources.claims:
            if (reading := readings.get(use.name)) is None:
                continue
            if use.request and use.request not in reading.requests:
                raise InputError(
                    f"container {container.name}: its claim {use.name} has no request "
                    f"{use.request}; it has {', '.join(reading.requests)}"
                )
            names = [use.request] if use.request else reading.requests
            used |= dict.fromkeys((use.name, name) for name in names)
        if len(used) > 1:
            first, second, *_ = map("/".join, used)
            raise InputError(
                f"container {container.name} uses two requests for cards, {first} and {second}; "
                "use one, with a count"
            )
        for key in used:
            users.setdefault(key, []).append(container.name)
    return users
