"""`gpuslice run`, with real processes on simulated cards."""

import getpass
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import gpuslice as package
from gpuslice.hardware.saved.smi import made_up_uuid
from testbed.host import wait_for
from tests.conftest import GPUSLICE, assert_one_clear_error, gpuslice
from tests.local.conftest import TENANT, ask, python


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 0", 0), ("exit 42", 42), ("kill -9 $$", 137), ("kill -INT $$", -2)],
)
def test_exit_status_and_streams_are_the_commands(machine, script, status):
    arguments = machine.arguments("--memory 1Gi", "sh", "-c", f"cat; echo err >&2; {script}")
    done = gpuslice(*arguments, stdin="in")
    assert (done.returncode, done.stdout, done.stderr) == (status, "in", "err\n")
    assert not list(machine.folder.glob("state/*/*gpuslice-run-*"))


def test_the_command_starts_with_the_callers_signal_state(machine):
    done = gpuslice(*machine.arguments("", "grep", "^Sig[BI]", "/proc/self/status"))
    masks = [int(line.split()[1], 16) for line in done.stdout.splitlines()]
    assert masks[0] == 0
    assert not masks[1] & 1 << signal.SIGPIPE - 1


def test_no_room_is_75_with_numbers(machine):
    machine.has(4096, 4096)
    for _ in range(2):
        ask(machine.start("--memory 3Gi", *TENANT))
    done = gpuslice(*machine.arguments("--memory 2Gi", "true"))
    assert_one_clear_error(done, "2048 MiB", "1024 MiB", status=75)
    hopeless = gpuslice(*machine.arguments("--memory 5Gi --wait", "true"))
    assert_one_clear_error(hopeless, "even if the machine were idle", status=75)


@pytest.mark.parametrize("victims", [["run"], ["keeper"], ["run", "keeper"]])
def test_a_booking_outlives_a_killed_run(machine, victims):
    process = machine.start(
        "--memory 3Gi", *python("import os; print(os.getppid(), flush=True); input()")
    )
    pids = {"run": process.pid, "keeper": int(process.stdout.readline())}
    for victim in victims:
        os.kill(pids[victim], signal.SIGKILL)
    assert not machine.has_room("2Gi")
    print(file=process.stdin)
    assert process.wait() == (-9 if "run" in victims else 0)
    wait_for(lambda: machine.has_room("4Gi"), "the booking to end")


def test_a_process_on_the_card_keeps_the_booking_when_all_else_is_gone(machine):
    code = (
        "import os; os.closerange(3, 999); print(os.getppid(), flush=True); "
        f"os.execv({TENANT[0]!r}, {TENANT!r})"
    )
    process = machine.start("--memory 3Gi", *python(code))
    keeper = int(process.stdout.readline())
    ask(process)
    process.kill()
    os.kill(keeper, signal.SIGKILL)
    assert (machine.has_room("2Gi"), machine.has_room("1Gi")) == (False, True)


def test_the_queue_is_in_order_of_arrival(machine):
    holder = machine.start("--memory 3Gi", *TENANT)
    ask(holder)
    order = machine.folder / "order"
    waiters = {}
    for name, memory in (("large", "4Gi"), ("quitter", "1Gi"), ("small", "1Gi"), ("last", "4Gi")):
        waiters[name] = machine.start(
            f"--memory {memory} --wait", "sh", "-c", f"echo {name} >> {order}"
        )
        assert waiters[name].stderr.readline().startswith("gpuslice: waiting")
    overtaker = gpuslice(*machine.arguments("--memory 1Gi", "true"))
    assert_one_clear_error(overtaker, "its room is held for job", "sh -c 'echo large", status=75)
    waiters.pop("quitter").kill()
    holder.terminate()
    assert [waiter.wait() for waiter in waiters.values()] == [0, 0, 0]
    assert order.read_text().split() == ["large", "small", "last"]


def test_fifty_at_once_never_oversell(machine):
    """Each that starts fills its limit, which the simulated card would refuse if oversold."""
    machine.has(10000, 10000)
    sizes = [600 + 100 * (number % 7) for number in range(50)]
    processes = [machine.start(f"--memory {size}Mi", *TENANT) for size in sizes]
    given, refused = Counter(), []
    for process, size in zip(processes, sizes, strict=True):
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), f"{size - 414}\n".encode())
        if line := process.stdout.readline():
            view = json.loads(line)
            assert (view["allowed"], view["used_mib"], view["total_mib"]) == (True, size, size)
            given[view["uuid"]] += size
        else:
            assert process.wait() == 75
            refused.append(size)
    assert len(given) == 2
    assert all(10000 - min(refused) < mib <= 10000 for mib in given.values())


def test_memory_used_outside_gpuslice_is_not_sold_and_a_tenants_counts_once(machine):
    assert ask(machine.spawn("simulate", machine.file, "--", *TENANT), 586)["used_mib"] == 1000
    assert ask(machine.start("--memory 2000Mi", *TENANT), 1586)["used_mib"] == 2000
    assert (machine.has_room("1097Mi"), machine.has_room("1096Mi")) == (False, True)


def test_this_machines_cards_through_nvml_and_sysfs(machine):
    """Also HAMi 1511: NVML cannot tell the second card's memory."""
    machine.has(4096, None)
    ask(machine.start("--memory 25%", *TENANT))
    environment = {"KUBECONFIG": "", "HOME": str(machine.folder)}
    done = gpuslice(
        "simulate", machine.file, "--", *GPUSLICE, "plan", "-o", "json", env=environment
    )
    facts = [(c["numa"], c["total_mib"], c["free_mib"]) for c in json.loads(done.stdout)["cards"]]
    assert facts == [(0, 4096, 3072), (1, None, None)]
    assert not machine.has_room("4Gi")
    assert ask(machine.start("", *TENANT), 50000)["allowed"]


def test_the_callers_visible_devices_narrow_the_choice(machine):
    machine.has(4096, 8192)

    def run_with(names):
        run = [*GPUSLICE, "run", "--", *TENANT]
        return gpuslice(
            "simulate", machine.file, "--", "env", f"CUDA_VISIBLE_DEVICES={names}", *run, stdin="0"
        )

    assert json.loads(run_with("1").stdout)["total_mib"] == 8192
    assert_one_clear_error(run_with("5"), "CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("flags", "command", "status", "words"),
    [
        ("--memory 8000", ["true"], 2, "write 8000Mi"),
        ("--memory 8GB", ["true"], 2, "write 8Gi"),
        ("--memory 0", ["true"], 2, "above 0"),
        ("--memory 150%", ["true"], 2, "100%"),
        ("--compute 30", ["true"], 2, "needs --memory"),
        ("--gpus 2", ["true"], 75, "2 whole cards"),
        ("", ["no-such-program"], 127, "not found"),
        ("", ["/etc/passwd"], 126, "not an executable"),
        ("", [*GPUSLICE, "run", "true"], 2, "do not nest"),
    ],
)
def test_bad_input_is_one_error_and_books_nothing(machine, flags, command, status, words):
    assert_one_clear_error(gpuslice(*machine.arguments(flags, *command)), words, status=status)
    assert machine.has_room("4Gi")


def test_a_live_booking_that_cannot_be_read_stops_all_booking(machine):
    ask(machine.start("--memory 1Gi", *TENANT))
    (record,) = machine.folder.glob("state/*/gpuslice-run-*/run.json")
    record.write_text('{"version": 2}')
    assert_one_clear_error(gpuslice(*machine.arguments("--memory 1Gi", "true")), "upgrade gpuslice")


@pytest.mark.parametrize("content", [None, b"not a library"])
def test_nothing_runs_if_the_limiter_cannot_be_loaded(machine, content):
    copy = shutil.copytree(Path(package.__file__).parent, machine.folder / "site/gpuslice")
    library = copy / "_native/libgpuslice.so"
    library.unlink() if content is None else library.write_bytes(content)
    arguments = machine.arguments("--memory 1Gi", "echo", "ran")
    assert_one_clear_error(gpuslice(*arguments, env={"PYTHONPATH": str(copy.parent)}), str(library))


def test_a_program_for_another_processor_is_refused(machine):
    program = machine.folder / "program"
    program.write_bytes(b"\x7fELF\x01" + bytes(100))
    program.chmod(0o755)
    assert_one_clear_error(gpuslice(*machine.arguments("", program)), "another kind of processor")


def test_only_our_own_files_are_removed_from_the_state_folder(machine):
    assert machine.has_room("1Gi")
    (folder,) = machine.folder.glob("state/simulated-*")
    kept = [folder / name / "model.ckpt" for name in ("run-baseline", "gpuslice-run-" + "0" * 16)]
    for path in kept:
        path.parent.mkdir()
        path.touch()
    assert machine.has_room("4Gi")
    assert all(path.exists() for path in kept)


def test_a_waiter_keeps_others_only_from_cards_that_it_could_use(machine):
    machine.has(4096, 40000)
    ask(machine.start("--memory 20000Mi", *TENANT))
    machine.waiting("--memory 30000Mi")
    assert (machine.has_room("4Gi"), machine.has_room("5Gi")) == (True, False)


def test_waiting_for_unmanaged_memory_to_go_blocks_nobody(machine):
    stranger = machine.spawn("simulate", machine.file, "--", *TENANT)
    ask(stranger)
    waiter = machine.waiting("--memory 4Gi")
    assert machine.has_room("1Gi")
    stranger.kill()
    assert waiter.wait() == 0


def test_a_stopped_waiter_blocks_nobody_for_long(machine):
    holder = machine.start("--memory 4Gi", *TENANT)
    ask(holder)
    waiter = machine.waiting("--memory 4Gi")
    waiter.send_signal(signal.SIGTSTP)
    try:
        os.waitpid(waiter.pid, os.WUNTRACED)
        holder.terminate()
        wait_for(lambda: machine.has_room("4Gi"), "the stopped waiter to be passed over")
    finally:
        waiter.send_signal(signal.SIGCONT)
    assert waiter.wait() == 0


def test_a_card_in_exclusive_compute_mode_takes_one_tenant(machine):
    machine.file.write_text("name, memory.total, compute_mode\nTesla T4, 4096, Exclusive_Process")
    ask(machine.start("--memory 1Gi", *TENANT))
    done = gpuslice(*machine.arguments("--memory 1Gi", "true"))
    assert_one_clear_error(done, "1 of 1 tenants", status=75)


def test_a_script_without_an_interpreter_line_runs(machine):
    script = machine.folder / "script"
    script.write_text("exit $1")
    script.chmod(0o755)
    assert gpuslice(*machine.arguments("", script, "5")).returncode == 5


def test_usage_shows_each_run_with_its_source(machine):
    tenant = machine.start("--memory 1Gi --compute 30 --burst", *TENANT)
    assert ask(tenant, 100)["used_mib"] == 514
    limits = (
        Path(f"/proc/{ask(tenant)['pid']}/environ").read_text().partition("GPUSLICE_LIMITS=")[2]
    )
    assert "\nburst\n" in Path(limits.partition("\0")[0]).read_text()
    shown = machine.spawn("usage", "--simulate", machine.file, "-o", "json")
    (run,) = json.load(shown.stdout)["runs"]
    assert re.match(rf"[0-9a-f]{{6}} {getpass.getuser()}: python\S* -S /", run.pop("owner"))
    assert run == {
        "card": 0,
        "limit_mib": 1024,
        "used_mib": 514,
        "managed_mib": 0,
        "compute": 30,
        "source": "process-list",
    }


WITHOUT_ENVIRONMENT = "import subprocess, sys; subprocess.run(sys.argv[1:], env={})"


@pytest.mark.parametrize(
    "prefix",
    [
        ["env", "-i"],
        ["env", "LD_PRELOAD=libz.so.1"],
        ["sh", "-c", 'unset LD_PRELOAD; "$@"', "sh"],
        ["bash", "-c", 'export LD_PRELOAD= LD_LIBRARY_PATH=/opt; unset GPUSLICE_LIMITS; "$@"', "-"],
        list(python(WITHOUT_ENVIRONMENT)),
    ],
    ids=["env -i", "another preload", "unset", "emptied", "subprocess"],
)
def test_the_limit_follows_a_child_that_changes_its_environment(machine, prefix):
    machine.has(40000, 16000)
    tenant = machine.start("--memory 2Gi", *prefix, *TENANT)
    view = ask(tenant, 4096)
    assert (view["allowed"], view["total_mib"], view["uuid"]) == (False, 2048, made_up_uuid("m", 1))
    assert ask(tenant, 1000)["used_mib"] == 1414
    maps = Path(f"/proc/{view['pid']}/maps").read_text()
    assert ("/libz.so" in maps) == ("LD_PRELOAD=libz.so.1" in prefix)


def test_a_script_may_set_the_visible_devices_or_take_them_for_numbers(machine):
    """As vLLM does, which then gives the number to NVML."""
    machine.has(40000, 16000)
    code = (
        "import os, pynvml as n; n.nvmlInit(); at = int(os.environ['CUDA_VISIBLE_DEVICES']);"
        "print(n.nvmlDeviceGetUUID(n.nvmlDeviceGetHandleByIndex(at)), os.environ['GPUSLICE_CARDS'])"
    )
    done = gpuslice(*machine.arguments("--memory 2Gi", sys.executable, "-c", code))
    assert done.stdout.split() == [made_up_uuid("m", 1)] * 2
    tenant = machine.start("--memory 2Gi", "env", "CUDA_VISIBLE_DEVICES=0", *TENANT)
    assert ask(tenant, 100)["uuid"] == made_up_uuid("m", 1)


def test_a_child_that_loses_the_limiter_keeps_to_the_granted_card(machine, tmp_path):
    machine.has(40000, 16000)
    launcher = built(
        tmp_path,
        "#include <stdlib.h>\n#include <unistd.h>\n"
        'int main(int _, char **words) { unsetenv("LD_PRELOAD"); execvp(words[1], words + 1); }',
        "-static",
    )
    tenant = machine.start("--memory 2Gi", "env", "CUDA_VISIBLE_DEVICES=0", launcher, *TENANT)
    found = ask(tenant, 100)
    assert (found["uuid"], found["total_mib"]) == (made_up_uuid("m", 1), 16000)


def test_a_program_with_its_own_options_for_address_sanitizer_starts(machine, tmp_path):
    source = 'const char *__asan_default_options(void) { return "detect_leaks=0"; } int main() {}'
    program = built(tmp_path, source, "-fsanitize=address")
    assert gpuslice(*machine.arguments("--memory 2Gi", program)).returncode == 0


def built(folder, source, *flags):
    command = ["cc", *flags, "-xc", "-", "-o", folder / "program"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(folder / "program")


def test_a_jetson_whose_uuid_has_no_prefix(machine):
    uuid = "3d8d8d6c-1a52-5f4e-9d7c-0123456789ab"
    machine.file.write_text(f"name, uuid, memory.total [MiB]\nOrin (nvgpu), {uuid}, [N/A]\n")
    for names in (uuid, f"GPU-{uuid[:8]}", "0"):
        run = ("env", f"CUDA_VISIBLE_DEVICES={names}", *GPUSLICE, "run", "--", *TENANT)
        view = json.loads(gpuslice("simulate", machine.file, "--", *run, stdin="100").stdout)
        assert (view["allowed"], view["uuid"]) == (True, f"GPU-{uuid}")
