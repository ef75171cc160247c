import subprocess
import sys

from support.services import DEADLINE


def diagnose(url, *flags):
    """Its status, output and errors."""
    command = [sys.executable, "-m", "fabricwatch", "diagnose", "--prometheus", url, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    return done.returncode, done.stdout, done.stderr
