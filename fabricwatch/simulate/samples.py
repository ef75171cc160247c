"""Makes the recordings in sample_logs: ``python -m fabricwatch.simulate.samples DIR``."""

import gzip
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.simulate import Options, Recording, simulate
from fabricwatch.simulate.recording import require_empty
from fabricwatch.simulate.week import WeekOptions, record_week

_PLAIN_BYTES = 40_000
_FOLDERS = {
    "healthy": Options(gpus=2, steps=40),
    "rank_missing": Options(gpus=2, steps=16, inspector=False, switches=False, silence=65),
    "compute_straggler": Options(gpus=2, steps=60),
    "network_congestion": Options(gpus=2, steps=64),
}
_HANG = Options(seed=1, hosts=2, gpus=2, steps=16, inspector=False, nics=False, switches=False, watchdog=True)
_WEEK = WeekOptions(seed=7, jobs=60, hosts=8, gpus=4)


def samples() -> Iterator[tuple[str, bytes]]:
    """Each sample file's path and content. Large files are compressed."""
    for name, options in _FOLDERS.items():
        recording = simulate(name, options)
        yield f"{name}.json", _label(recording)
        for path, data in recording.files():
            if len(data) > _PLAIN_BYTES:
                yield f"{name}/{path}.gz", gzip.compress(data, mtime=0)
            else:
                yield f"{name}/{path}", data
    recording = simulate("rank_missing", _HANG)
    yield "hang.json", _label(recording)
    yield "hang.log", recording.console().encode()
    recording = record_week(_WEEK)
    yield "week.json", _label(recording)
    for path, data in recording.files():
        is_log = path.endswith(".out")
        yield f"week/{path}{'.gz' * is_log}", gzip.compress(data, mtime=0) if is_log else data


def _label(recording: Recording) -> bytes:
    return json.dumps(recording.label, indent=1).encode() + b"\n"


def main(arguments: list[str]) -> int:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        print("usage: python -m fabricwatch.simulate.samples DIR", file=sys.stderr)
        return 2
    folder = Path(arguments[0])
    try:
        require_empty(folder)
        for path, data in samples():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
    except (FabricwatchError, OSError) as error:
        print(f"{folder}: {reason(error)}" if isinstance(error, OSError) else error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
