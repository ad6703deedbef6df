import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from testbed import tools
from testbed.host import CHART, run


@pytest.fixture
def render(tmp_path):
    """`helm template`, with no cluster. `reused` renders as `upgrade --reuse-values` does."""
    if reason := tools.missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    tools.install()

    def rendered(*flags, values=None, reused=False):
        chart = CHART
        if reused:
            chart = shutil.copytree(CHART, tmp_path / "chart", dirs_exist_ok=True)
            shutil.copy(Path(__file__).with_name("first-values.yaml"), chart / "values.yaml")
        command = (tools.program("helm"), "template", "gpuslice", chart, "--namespace=gpuslice")
        text = run(*command, *flags, "--values=-", stdin=json.dumps(values or {}))
        return [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]

    return rendered


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def pods_of(objects):
    """The pod templates, by their workload's name."""
    workloads = of_kind(objects, "DaemonSet", "Deployment")
    return {each["metadata"]["name"]: each["spec"]["template"] for each in workloads}
