"""Puts the compiled libraries into the wheel."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeLibraries(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(str(Path(self.root, "native/build.py")))
        if version == "editable":
            script["build"](script["IN_PACKAGE"])
            return
        self._folder = tempfile.TemporaryDirectory()
        script["build"](Path(self._folder.name))
        build_data["force_include"][self._folder.name] = "gpuslice/_native"
        # The libraries do not link to Python, so one wheel serves every Python version.
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
