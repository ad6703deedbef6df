"""`gpuslice resize`: another size for a running pod, or for a job on this machine."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Output, Simulate, pod_named, size_mib
from gpuslice.cli.origin import ThisMachine, bookings_folder
from gpuslice.cli.output import Format, plain
from gpuslice.core.model.errors import InputError

if TYPE_CHECKING:
    from gpuslice.core.model.resizes import Progress

_Wish = tuple[int | None, int | None, bool]  # memory, compute, and whether the rest is reset


def resize(
    target: Annotated[
        str,
        typer.Argument(
            metavar="POD|ID", help="A pod's NAME or NAMESPACE/NAME, or a job's id or name."
        ),
    ],
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Memory on each of its cards, such as 6Gi.")
    ] = None,
    compute: Annotated[
        int | None,
        typer.Option(metavar="PERCENT", min=0, max=100, help="Its share of each card's time."),
    ] = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Go back to the size that it started with.")
    ] = False,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", metavar="NAME", help="The pod's. Default: the kubeconfig's."
        ),
    ] = None,
    wait: Annotated[
        int,
        typer.Option(metavar="SECONDS", min=0, max=86_400, help="How long to wait for the size."),
    ] = 5,
    local: ThisMachine = False,
    simulate: Simulate = None,
    output: Output = Format.TABLE,
) -> None:
    """Change the memory or compute share of a running pod or job, with no restart.

    With no size, it shows how far the last resize has got. Exits 1 if the new limit does not hold
    yet; the resize then goes on by itself.
    """
    from msgspec.structs import asdict

    from gpuslice.cli.current_cluster import has_kubeconfig
    from gpuslice.cli.render.reports import as_json
    from gpuslice.core.model.resizes import Stage

    memory_mib = None if memory is None else size_mib("--memory", memory)
    if memory_mib == 0:
        raise InputError("--memory must be more than 0")
    if (local or simulate) and namespace:
        raise InputError("--namespace is for pods, and a job on this machine has none")
    wish = memory_mib, compute, reset
    is_pod = namespace or (has_kubeconfig() and not _is_a_job(target))
    if is_pod and not (local or simulate):
        import asyncio

        kind, (name, found) = "Pod", asyncio.run(_pod(*pod_named(target, namespace), wish, wait))
    else:
        kind, (name, found) = "Job", _job(target, simulate, wish, wait)
    if output is Format.JSON:
        print(as_json({"name": name, **asdict(found)}))
    else:
        print(plain(f"{kind} {name} {found.sentence}"))
    if found.stage in (Stage.PENDING, Stage.WAITING):
        raise typer.Exit(1)


def _is_a_job(target: str) -> bool:
    """Only by its id, since a job and a pod may well have the same name."""
    from gpuslice.local.store.records import ID_DIGITS, RUN_PREFIX

    is_id = re.fullmatch(f"[0-9a-f]{{{ID_DIGITS}}}", target)
    return bool(is_id and any(bookings_folder(None).glob(f"{RUN_PREFIX}{target}*")))


def _job(target: str, simulate: Path | None, wish: _Wish, patience: int) -> tuple[str, "Progress"]:
    from gpuslice.local.resizing.asking import resize_job
    from gpuslice.local.store.state import State
    from gpuslice.local.survivors import leave_limit

    leave_limit(even_if_live=True)  # under a limit, the driver shows only that job's cards
    state = State(bookings_folder(simulate), with_commands=False)
    return resize_job(state, target, *wish, patience)


async def _pod(
    namespace: str | None, name: str, wish: _Wish, patience: int
) -> tuple[str, "Progress"]:
    from gpuslice.cluster.resizing.asking import changes_for, resize_pod
    from gpuslice.kube.api import Api, ApiError

    api = Api.connect()
    namespace = namespace or api.namespace
    try:
        pod = await api.get_pod(namespace, name)
        return pod.full_name, await resize_pod(api, pod, changes_for(*wish), patience)
    except ApiError as error:
        if error.status == 404:
            raise InputError(f"there is no pod {name} in the namespace {namespace}") from error
        raise InputError(str(error)) from error
    finally:
        await api.close()
