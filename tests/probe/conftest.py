import subprocess
from pathlib import Path

import pytest

from fabricwatch.probe.build import FLAGS
from fabricwatch.resources import shipped
from support.services import program
from tests.probe.playing import Build

STRICT = ("-Wall", "-Wextra", "-Wconversion", "-Werror")


def compiled(folder, *flags):
    build, compiler = Build(folder / "player", folder / "probe.so"), program("cc")
    sources = sorted(shipped("probe").glob("*.c"))
    subprocess.run([compiler, *FLAGS, *STRICT, *flags, "-o", build.library, *sources], check=True)
    player = Path(__file__).with_name("player.c")
    subprocess.run(
        [compiler, "-pthread", "-rdynamic", *flags, "-o", build.player, player, "-ldl"], check=True
    )
    return build


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="session", params=["address,undefined", "thread"])
def sanitized(request, tmp_path_factory):
    flags = "-O1", "-g", f"-fsanitize={request.param}", "-fno-sanitize-recover=all"
    return compiled(tmp_path_factory.mktemp("sanitized"), *flags)
