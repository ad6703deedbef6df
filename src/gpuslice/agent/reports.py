"""What the agent tells users on its Lease: its node's usage, and doctor's checks of the node."""

import asyncio
from dataclasses import replace
from typing import NoReturn

from gpuslice.agent.checks.findings import FINDINGS, NodeFindings
from gpuslice.agent.checks.node import node_findings
from gpuslice.agent.checks.settings import NodeSettings
from gpuslice.agent.grants.guard import Guard
from gpuslice.agent.usage.latest import LatestUsage
from gpuslice.core.model.usage import NodeUsage
from gpuslice.files import stored
from gpuslice.kube.annotations import USAGE, may_replace, usage_text
from gpuslice.kube.objects import Lease

_CHECK_SECONDS = 120.0

_SHAPES: dict[str, type[stored.Format]] = {USAGE: NodeUsage, FINDINGS: NodeFindings}


class Reports:
    def __init__(self, usage: LatestUsage) -> None:
        self.lease: Lease | None = None  # as it was last seen
        self._usage = usage
        self._findings: NodeFindings | None = None

    def current(self) -> dict[str, str]:
        """The reports as Lease annotations, except where the Lease has one in a newer format."""
        reports = {USAGE: usage_text(self._usage.current())}
        if self._findings is not None:
            reports[FINDINGS] = stored.encode(self._findings)
        if (lease := self.lease) is None:
            return reports
        return {
            k: text for k, text in reports.items() if may_replace(lease.metadata, k, _SHAPES[k])
        }

    async def keep_checking(self, host: NodeSettings, guard: Guard, driver: int) -> NoReturn:
        while True:
            node = replace(host, cards=guard.cards, driver=driver)
            self._findings = await asyncio.to_thread(node_findings, node)
            await asyncio.sleep(_CHECK_SECONDS)
