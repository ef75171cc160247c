"""Time and memory of each command on input that is too large, too deep or endless.

python benchmarks/limits.py [INPUT...]

Exits 1 unless every run names the limit that it met, in at most 256 MiB.
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MAX_MIB = 256
MB = 1_000_000
PICKLE = b"\x80\x04\x8c\x07entries"
DUMP = b'{"pg_config":{},"entries":['
ARCHIVE = Path(__file__).parent.parent / "tests/data/baseline-v1.json"


def packed(start, unit, megabytes):
    yield gzip.compress(start)
    yield from [gzip.compress(unit * (MB // len(unit)))] * megabytes


def repeated(start, unit, megabytes):
    yield start
    yield from [unit * (MB // len(unit))] * megabytes


# In blocks, since a child's peak memory starts from its parent's.
LOGS = {
    "long-line": lambda: repeated(b"", b"x", 200),
    "long-json-line": lambda: repeated(b"[", b"{},", 200),
    "deep-arrays": lambda: repeated(b"", b"[", 1),
    "deep-objects": lambda: repeated(b"", b'{"a":', 1),
    "deep-lines": lambda: repeated(b"", b"[\n", 1),
    "wide-document": lambda: repeated(b"[\n", b'{"a":0},' * 1000 + b"\n", 10),
    "gzip-zeros": lambda: packed(b"", b"\0", 10_000),
    "gzip-lines": lambda: packed(b"", b"x\n", 10_000),
}
# A dump's name gives its rank, so on a pipe it is not opened as one.
DUMPS = {
    "deep-dump": lambda: repeated(DUMP, b"[", 1),
    "wide-dump": lambda: repeated(DUMP, b'{"a":0},', 30),
    "pickle-dicts": lambda: repeated(PICKLE, b"}", 30),
    "pickle-stack": lambda: repeated(PICKLE, b"N", 30),
    "pickle-marks": lambda: repeated(PICKLE, b"N(", 30),
    "pickle-strings": lambda: repeated(PICKLE, b"\x8c\x02ab", 30),
    "pickle-gzip": lambda: packed(PICKLE, b"]", 10_000),
}


def run(words, piped, folder):
    """CPU seconds, peak MiB and what it said."""
    with open(folder / "said", "w+b") as said:
        cat = subprocess.Popen(["cat", piped], stdout=subprocess.PIPE) if piped else None
        command = [sys.executable, "-m", "fabricwatch", *map(str, words)]
        child = subprocess.Popen(command, stdin=cat and cat.stdout, stdout=said, stderr=said)
        usage = os.wait4(child.pid, 0)[2]
        if cat:
            cat.communicate()
        said.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, said.read()


def main():
    parser, inputs = argparse.ArgumentParser(description=__doc__.splitlines()[0]), LOGS | DUMPS
    parser.add_argument("names", nargs="*", metavar="INPUT", help=", ".join(inputs))
    names, failed = parser.parse_args().names or inputs, False
    with tempfile.TemporaryDirectory() as scratch:
        folder, path = Path(scratch), Path(scratch, "rank_0")
        commands = {
            "parse": ["parse"],
            "diagnose": ["diagnose"],
            "report": ["report", "-o", folder / "page.html"],
            "record": ["baseline", "record", "-o", folder / "archive"],
            "compare": ["baseline", "compare", ARCHIVE],
        }
        for name in names:
            with path.open("wb") as file:
                file.writelines(inputs[name]())
            runs = {what: run([*words, path], None, folder) for what, words in commands.items()}
            if name in LOGS:
                runs |= {f"{what} from a pipe": run(words, path, folder) for what, words in commands.items()}
            seconds, memory = (max(result[at] for result in runs.values()) for at in (0, 1))
            mute = [what for what, result in runs.items() if b"limit of" not in result[2]]
            complaint = f"; no limit named by {', '.join(mute)}" * bool(mute)
            print(f"{name:<15} at most {seconds:4.1f} s of CPU and {memory:3.0f} MiB{complaint}", flush=True)
            failed |= bool(mute) or memory > MAX_MIB
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
