"""The story of `gpuslice demo`. Every number printed is read back, and every claim is checked."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import msgspec

from gpuslice.core.model.units import MIB
from gpuslice.hardware.driver import nvml
from gpuslice.local.store.state import STATE_VARIABLE
from gpuslice.offline.saved.reading import read_cluster
from gpuslice.simulator.machine import SimulatedMachine

_CLUSTER = """\
nodes:
  - name: demo
    cards:
      - {model: Tesla T4, memory: 15360Mi, reserved: 448Mi, count: 2}
"""


class DemoFailed(Exception):
    pass


class _View(msgspec.Struct):
    allowed: bool
    pid: int
    uuid: str
    total_mib: int
    used_mib: int


class _Tenant:
    """A real `gpuslice run`, whose program allocates what we tell it to."""

    def __init__(self, folder: Path, name: str, memory: str) -> None:
        self.name = name
        self.flags = ["--memory", memory, "--wait"]
        # Under its own name, since `run` calls a command by its program's.
        program = folder / name
        program.symlink_to(Path(sys.executable).resolve())
        run = [sys.executable, "-m", "gpuslice", "run", "--simulate", str(folder / "cluster.yaml")]
        self._process = subprocess.Popen(
            [*run, *self.flags, "--", program, "-I", Path(__file__).with_name("tenant.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            bufsize=1,
        )

    def ask(self, mib: int = 0) -> None:
        print(mib, file=self._process.stdin)

    def line(self) -> str:
        assert self._process.stdout is not None
        return str(self._process.stdout.readline()).strip()

    def answer(self) -> _View:
        line = self.line()
        _expect(line.startswith("{"), f"{self.name} said: {line}")
        return msgspec.json.decode(line, type=_View)

    def allocate(self, mib: int = 0) -> _View:
        self.ask(mib)
        return self.answer()

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()


def _expect(claim: bool, otherwise: str) -> None:
    if not claim:
        raise DemoFailed(otherwise)


def tour() -> None:
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-demo-")))
        (folder / "cluster.yaml").write_text(_CLUSTER)
        os.environ[STATE_VARIABLE] = str(folder)
        node = read_cluster([folder / "cluster.yaml"]).nodes["demo"]
        SimulatedMachine.create(folder, node).enter()
        cleanup.enter_context(nvml.session())
        _Tour(folder, cleanup).tell()


class _Tour:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder = folder
        self._cleanup = cleanup
        self._cards = {reading.card.uuid: reading.card for reading in nvml.read_cards()}

    def tell(self) -> None:
        card = next(iter(self._cards.values()))
        print(
            f"Real processes on {len(self._cards)} simulated {card.model} cards. Each has "
            f"{card.total_mib} MiB, of which {card.bookable_mib} can be booked."
        )
        notebook, server, trainer = self._share()
        self._hit_the_limit(notebook, trainer)
        batch = self._wait(leaving=trainer, staying=[notebook, server])
        self._compare([notebook, server, batch])

    def _start(self, name: str, memory: str) -> _Tenant:
        tenant = _Tenant(self._folder, name, memory)
        self._cleanup.callback(tenant.stop)
        print(f"   $ gpuslice run {' '.join(tenant.flags)} -- {name}")
        return tenant

    def _show(self, tenant: _Tenant, view: _View) -> None:
        print(
            f"     {tenant.name} is on card {self._cards[view.uuid].index} and sees "
            f"{view.used_mib} of {view.total_mib} MiB used"
        )

    def _share(self) -> list[_Tenant]:
        print("\n1. Several workloads share a card, and each sees its limit as the card's size.")
        tenants, cards = [], []
        for name, gib in (("notebook", 4), ("server", 9), ("trainer", 6)):
            tenant = self._start(name, f"{gib}Gi")
            view = tenant.allocate(2048)
            _expect(view.allowed and view.total_mib == gib * 1024, f"{name} got {view}")
            self._show(tenant, view)
            tenants.append(tenant)
            cards.append(view.uuid)
        _expect(cards[0] == cards[2], "notebook and trainer do not share a card")
        return tenants

    def _hit_the_limit(self, greedy: _Tenant, neighbour: _Tenant) -> None:
        print("\n2. One is stopped at its limit, and its neighbour carries on.")
        for tenant, mib, should_fit in (
            (greedy, 1024, True),
            (greedy, 1024, False),
            (neighbour, 3072, True),
        ):
            view = tenant.allocate(mib)
            _expect(view.allowed == should_fit, f"{tenant.name} asked for {mib} MiB and got {view}")
            print(
                f"     {tenant.name} asks for {mib} MiB more: "
                f"{'granted' if view.allowed else 'CUDA_ERROR_OUT_OF_MEMORY'} "
                f"({view.used_mib} of {view.total_mib} MiB used)"
            )

    def _wait(self, leaving: _Tenant, staying: list[_Tenant]) -> _Tenant:
        booked = sum(tenant.allocate().total_mib for tenant in (leaving, *staying))
        free = sum(card.bookable_mib or 0 for card in self._cards.values()) - booked
        print(f"\n3. One waits: {free} MiB are free in all, but no single card has room.")
        batch = self._start("batch", "8Gi")
        batch.ask(4096)
        message = batch.line()
        _expect(message.startswith("gpuslice: waiting"), f"batch did not wait: {message}")
        print("     " + message.replace(". ", ".\n     "))
        leaving.stop()
        print(f"   {leaving.name} ends.")
        self._show(batch, batch.answer())
        return batch

    def _compare(self, tenants: list[_Tenant]) -> None:
        print("\n4. Usage inside equals usage on the host, CUDA context included.")
        on_host = {reading.card.uuid: reading.process_bytes for reading in nvml.read_cards()}
        for tenant in tenants:
            view = tenant.allocate()
            host_mib = on_host[view.uuid].get(view.pid, 0) // MIB
            print(f"     {tenant.name:<9} inside {view.used_mib} MiB, on the host {host_mib} MiB")
            _expect(view.used_mib == host_mib, f"{tenant.name} differs from the host")
