"""The live demonstration, which a newcomer runs first."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon_process import fetch
from support.services import program

ROOT = Path(__file__).parents[2]


@pytest.mark.real_service
def test_the_live_demonstration_pages_once_for_the_right_rank_and_stops_its_servers():
    program("prometheus"), program("prometheus-alertmanager")
    done = subprocess.run([sys.executable, ROOT / "deploy/demo/page.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (page,) = re.findall(r"PAGE for the job's owner: (.*?) The simulator", " ".join(done.stdout.split()))
    assert re.search(r"had stopped (rank \d+ on \S+)\.", done.stdout)[1] in page
    servers = re.findall(r"http://[\d.:]+", done.stdout)
    assert len(servers) == 3
    for url in servers:
        with pytest.raises(OSError, match="refused"):
            fetch(url)
