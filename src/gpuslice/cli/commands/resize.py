"""`gpuslice resize`: another size for a running pod, or for a job on this machine."""

from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Output, Simulate, pod_named, size_mib
from gpuslice.cli.origin import ThisMachine
from gpuslice.cli.output import Format, plain
from gpuslice.core.model.errors import InputError

if TYPE_CHECKING:
    from gpuslice.cluster.resizing.asking import Changes
    from gpuslice.cluster.resizing.progress import Progress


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
    import asyncio

    from msgspec.structs import asdict

    from gpuslice.cli.render.reports import as_json
    from gpuslice.cluster.resizing.asking import changes_for
    from gpuslice.cluster.resizing.progress import Stage

    memory_mib = None if memory is None else size_mib("--memory", memory)
    if memory_mib == 0:
        raise InputError("--memory must be more than 0")
    changes = changes_for(memory_mib, compute, reset)
    name, found = asyncio.run(_pod(*pod_named(target, namespace), changes, wait))
    if output is Format.JSON:
        print(as_json({"name": name, **asdict(found)}))
    else:
        print(plain(f"Pod {name} {found.sentence}"))
    if found.stage in (Stage.PENDING, Stage.WAITING):
        raise typer.Exit(1)


async def _pod(
    namespace: str | None, name: str, changes: "Changes", patience: int
) -> tuple[str, "Progress"]:
    from gpuslice.cluster.resizing.asking import resize_pod
    from gpuslice.kube.api import Api, ApiError

    api = Api.connect()
    namespace = namespace or api.namespace
    try:
        pod = await api.get_pod(namespace, name)
        return pod.full_name, await resize_pod(api, pod, changes, patience)
    except ApiError as error:
        if error.status == 404:
            raise InputError(f"there is no pod {name} in the namespace {namespace}") from error
        raise InputError(str(error)) from error
    finally:
        await api.close()
