"""`gpuslice dashboard`: the read-only web page."""

from dataclasses import replace
from typing import Annotated

import typer

from gpuslice.cli import options
from gpuslice.cli.options import ClusterFiles, MinRuntime, Preemption, Simulate
from gpuslice.cli.origin import (
    DEFAULT_SUGGEST_AFTER,
    AgentNamespace,
    SuggestAfter,
    ThisMachine,
    chosen_origin,
)
from gpuslice.cli.output import say


def dashboard(
    address: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="Where to serve the page. Port 0 picks a free one. On loopback only you and root "
            "can read it; elsewhere, whoever can reach it.",
        ),
    ] = "127.0.0.1:8470",
    all_users: Annotated[
        bool, typer.Option("--all-users", help="Let every user of this machine read the page.")
    ] = False,
    cluster: ClusterFiles = None,
    local: ThisMachine = False,
    simulate: Simulate = None,
    agent_namespace: AgentNamespace = "gpuslice",
    suggest_after: SuggestAfter = DEFAULT_SUGGEST_AFTER,
    preemption: Preemption = True,
    min_runtime: MinRuntime = 60,
) -> None:
    """Serve a read-only web page of cards, tenants and waiting pods.

    It prints the page's URL, and runs until it is interrupted.
    """
    from gpuslice.core.queueing.rules import Rules
    from gpuslice.kube.service import run_service
    from gpuslice.views.web.listener import Listener
    from gpuslice.views.web.server import serve

    host, port = options.address("--address", address)
    origin = chosen_origin(cluster, local, simulate, agent_namespace)
    listener = Listener(host, port, all_users)  # first, since a large cluster is slow to read
    origin = replace(origin, with_commands=listener.is_private)

    def announce() -> None:
        if not listener.on_loopback:
            say(
                f"warning: {host} is not a loopback address and the page has no login, so "
                "whoever can reach it sees the nodes and pods that you can"
            )
        print(listener.url, flush=True)

    rules = Rules(preempts=preemption, least_runtime_seconds=min_runtime)
    with listener.socket:
        run_service(serve(listener, origin, suggest_after, announce, rules))
