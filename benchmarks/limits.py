"""Time and memory of each command on input that is too large, too deep or endless.

python benchmarks/limits.py [INPUT...]

Exits 1 unless every run names the limit that it met, in at most 256 MiB.
"""

import argparse
import bz2
import gzip
import io
import lzma
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_MIB = 256
MB = 1_000_000
PICKLE = b"\x80\x04\x8c\x07entries"
DUMP = b'{"pg_config":{},"entries":['
LOKI = b'{"data":{"resultType":"streams","result":[{"values":'
ARCHIVE = Path(__file__).parent.parent / "tests/data/baseline-v1.json"


def packed(start, unit, megabytes, compress=gzip.compress):
    yield compress(start)
    yield from [compress(unit * (MB // len(unit)))] * megabytes


def tar_header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def tar_of(content, count):
    padded = content + bytes(-len(content) % tarfile.BLOCKSIZE)
    for number in range(count):
        yield tar_header(f"{number}.log", len(content)) + padded


def zip_of(block, blocks, count=1):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(count):
            with archive.open(f"{number}.log", "w") as member:
                for _ in range(blocks):
                    member.write(block)
    yield data.getvalue()


def zip_in_zip(depth):
    data = b"a line\n"
    for _ in range(depth):
        (data,) = zip_of(data, 1, 2)
    yield data


def loki_streams(count):
    for number in range(count):
        yield b'{"labels":{"pod":"%d"},"line":"a","timestamp":"%d"}\n' % (number, 1_772_460_431 - number)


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
    "xz-zeros": lambda: packed(b"", b"\0", 10_000, lambda data: lzma.compress(data, preset=1)),
    "bzip2-zeros": lambda: packed(b"", b"\0", 10_000, bz2.compress),
    "zstd-lines": lambda: packed(b"", b"x\n", 10_000, zstd.compress),
    "tar-member": lambda: packed(tar_header("a.log", 10_000 * MB), b"x", 10_000),
    "tar-header": lambda: repeated(tar_header("a", 200 * MB, tarfile.XHDTYPE), b"x", 200),
    "tar-of-bombs": lambda: tar_of(zstd.compress(b"x" * MB) * 60, 1000),
    "tar-of-many": lambda: tar_of(b"a line\n", 50_000),
    "zip-member": lambda: zip_of(b"x" * MB, 500),
    "zip-in-zip": lambda: zip_in_zip(12),
    "export-deep": lambda: repeated(LOKI, b"[", 10),
    "export-record": lambda: repeated(LOKI + b'[["1","', b"x", 200),
    "export-wide": lambda: repeated(LOKI + b"[[", b"{},", 200),
    "export-row": lambda: repeated(b"timestamp,message\n", b'"a\n",', 200),
    "export-streams": lambda: loki_streams(50_000),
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
            cat.stdout.close()
            cat.wait()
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
