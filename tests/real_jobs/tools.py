"""What the tests against real PyTorch and NCCL share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def real_python():
    """The interpreter that has requirements.txt installed. Skips the test without one."""
    python = os.environ.get("REAL_JOBS_PYTHON") or pytest.skip("REAL_JOBS_PYTHON is not set")
    return os.path.abspath(python)


def fabricwatch(*arguments):
    command = [sys.executable, "-m", "fabricwatch", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=HERE.parents[1])
