import subprocess
from pathlib import Path

import pytest
import yaml

from support.services import DEADLINE, program

CHART = Path(__file__).parents[2] / "deploy/helm/fabricwatch"


@pytest.fixture
def helm(tmp_path):
    """Runs `helm lint` or `helm template` on these values."""

    def run(command, values, *flags, chart=CHART):
        (file := tmp_path / "values.yaml").write_text(
            yaml.safe_dump({"image": {"repository": "image"}} | values)
        )
        arguments = [program("helm"), command, chart, "--values", file, *flags]
        return subprocess.run(
            arguments, env={"HOME": tmp_path}, capture_output=True, text=True, timeout=DEADLINE
        )

    return run


@pytest.fixture
def render(helm):
    """The chart's objects by kind. Later ones of a kind go by their name."""

    def run(values, *flags, **options):
        done = helm("template", values, *flags, **options)
        assert done.returncode == 0, done.stderr
        objects = {}
        for item in filter(None, yaml.safe_load_all(done.stdout)):
            objects[item["metadata"]["name"] if item["kind"] in objects else item["kind"]] = item
        return objects

    return run
