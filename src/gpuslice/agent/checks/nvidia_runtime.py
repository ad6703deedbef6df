"""NVIDIA's runtime, which gives a container whatever cards NVIDIA_VISIBLE_DEVICES names.

CUDA images set that to `all`. The agent overrides it, but only in containers that ask for a GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from gpuslice.agent.checks.findings import Check, Finding, few
from gpuslice.agent.checks.host import Garbled, Host, Unreadable
from gpuslice.agent.checks.runtime import Runtime

ISOLATION = Check("card-isolation")
HANDOVER = Check("handover")

_SETTING = "accept-nvidia-visible-devices-envvar-when-unprivileged"
_CONFIG = PurePath("nvidia-container-runtime/config.toml")
_PROGRAMS = ("nvidia-container-runtime", "nvidia-container-toolkit")
_USE_CDI = "the Helm value agent.handover=cdi (--handover cdi)"


@dataclass(frozen=True)
class _Use:
    """One way in which containers come under NVIDIA's runtime."""

    handler: str  # or the file of a hook
    for_all: bool
    config: PurePath
    by_operator: bool
    obeys_variable: bool


def check_isolation(host: Host, runtime: Runtime, by_cdi: bool) -> Iterator[Finding]:
    uses = list(_uses(host, runtime))
    lax = [use for use in uses if use.obeys_variable]
    if not uses:
        yield ISOLATION.ok(f"{runtime.name} does not use NVIDIA's runtime.")
    elif not lax:
        yield ISOLATION.ok("NVIDIA's runtime ignores NVIDIA_VISIBLE_DEVICES in unprivileged pods.")
    for config in dict.fromkeys(use.config for use in lax):
        alike = [use for use in lax if use.config == config]
        fix = _how_to_stop(alike[0], by_cdi)
        harm = (
            "whose image sets NVIDIA_VISIBLE_DEVICES=all, as CUDA images do, gets every card with "
            "no booking and no limit if it asks for none."
        )
        if always := next((use.handler for use in alike if use.for_all), None):
            found = f"{runtime.name} runs containers under NVIDIA's runtime by default ({always})."
            yield ISOLATION.problem(f"{found} A pod {harm}", fix)
        else:
            found = f"A pod that names a RuntimeClass for {few([use.handler for use in alike])}"
            yield ISOLATION.warning(f"{found}, and {harm}", fix)


def check_env_handover(host: Host, runtime: Runtime) -> Iterator[Finding]:
    uses = list(_uses(host, runtime))
    working = [use for use in uses if use.obeys_variable]
    if not uses:
        yield HANDOVER.problem(
            f"The env handover needs NVIDIA's runtime, and {runtime.config} sets up none. "
            "Containers start with no card.",
            f"Set {_USE_CDI}. Or run `nvidia-ctk runtime configure "
            f"--runtime={runtime.name.lower().replace('-', '')}` and restart {runtime.name}.",
        )
    elif not working:
        yield HANDOVER.problem(
            f"{uses[0].config} has {_SETTING} = false, so the env handover gives no card.",
            f"Set {_USE_CDI}.",
        )
    elif any(use.for_all for use in working):
        yield HANDOVER.ok("NVIDIA's runtime is the default, as the env handover needs.")
    else:
        yield HANDOVER.warning(
            "NVIDIA's runtime is not the default, so the env handover gives cards only to pods "
            f"with a RuntimeClass for {few([use.handler for use in working])}.",
            "Make sure that the Helm value gpuPods.runtimeClassName names it, or set "
            f"{runtime.default_setting}. Better, set {_USE_CDI}.",
        )


def _how_to_stop(use: _Use, by_cdi: bool) -> str:
    fix = f"Set {_SETTING} = false at the top of {use.config}, above any [table]."
    if use.by_operator:
        fix = (
            f"Set {_SETTING} = false. The GPU Operator rewrites {use.config}, so do it in that "
            f'chart: add {_SETTING.upper().replace("-", "_")} with the value "false" to '
            "toolkit.env."
        )
    if by_cdi:
        return fix
    return f"First move to CDI with {_USE_CDI}, since this stops the env handover too. {fix}"


def _uses(host: Host, runtime: Runtime) -> Iterator[_Use]:
    ways = [(name, name == runtime.default_handler, p) for name, p in runtime.handlers.items()]
    ways += [(f"the hook {path}", True, program) for path, program in runtime.hooks.items()]
    for handler, for_all, program in ways:
        if not PurePath(program).name.startswith(_PROGRAMS):
            continue
        # The Operator's programs are wrappers that point at a config beside them.
        folder = PurePath("/", program).parent
        by_operator = folder.name == "toolkit" or host.exists(folder / ".config" / _CONFIG)
        config = (folder / ".config" if by_operator else PurePath("/etc")) / _CONFIG
        settings = host.toml(config)
        if settings is None and by_operator:
            raise Unreadable(f"{config}, the config of {program}, does not exist")
        obeys = (settings or {}).get(_SETTING, True)
        if not isinstance(obeys, bool):
            raise Garbled(f"{config} is not valid: {_SETTING} must be true or false, unquoted")
        yield _Use(handler, for_all, config, by_operator, obeys)
