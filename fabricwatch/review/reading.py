"""Reads a tree of jobs and the sacct exports in it or beside it, and gives their review."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fabricwatch.config import Config
from fabricwatch.drivers.analysis import is_telemetry
from fabricwatch.drivers.grouping import bundles
from fabricwatch.drivers.progress_bar import progress_bar
from fabricwatch.errors import FabricwatchError
from fabricwatch.review import sacct
from fabricwatch.review.accounting import with_records
from fabricwatch.review.attempts import Judge, Judged
from fabricwatch.review.document import Review
from fabricwatch.sources.logs.files import HEAD, FileReader, expand, read_whole
from fabricwatch.sources.logs.unpack import Input
from fabricwatch.sources.node.saved_sysfs import saved_readers
from fabricwatch.text import decode, printable

Bundle = list[Input]
# Judges every bundle, in any order, and yields each result with its bundle's index.
Runner = Callable[[Judge, Sequence[Bundle]], Iterator[tuple[int, Judged]]]


def one_by_one(judge: Judge, found: Sequence[Bundle]) -> Iterator[tuple[int, Judged]]:
    return enumerate(map(judge.judge, found))


def review(
    paths: Sequence[Path], exports: Sequence[Path], config: Config, run: Runner = one_by_one
) -> Review:
    """Raises FabricwatchError for a path that does not exist, and for a named export that cannot be read."""
    judge, read = Judge(config), [_export(path, printable(str(path)), config) for path in exports]
    listed, named = expand(paths), set(map(os.path.realpath, exports))
    # A shell's * names every file, and one of them must not end the review.
    files = {path: is_named and len(listed) == 1 for path, is_named in listed.items()}
    logs = []
    for file in saved_readers(files, judge.tables, config.zone):
        if not _is_export(file.reader):
            logs.append(file)
        elif os.path.realpath(file.reader.path) not in named:
            read.append(_found_export(file, config))
    found = bundles(logs, config.zone, lambda file: is_telemetry(file, config, judge.tables)) if logs else []
    results: dict[int, Judged] = {}
    with progress_bar([file.reader for bundle in found for file in bundle]) as advance:
        for at, result in run(judge, found):
            results[at] = result
            for file in found[at]:
                file.reader.offset = file.reader.size() or 0
            advance()
    judged = [results[at] for at in range(len(found))]
    attempts, spots = with_records(
        [attempt for each in judged for attempt in each.attempts],
        [row for each in read for row in each.records],
    )
    # pandas starts threads, so it is imported only once the workers have been forked.
    from fabricwatch.review.summary import summarise

    skipped = [why for each in read for why in each.skipped] + [
        why for each in judged for why in each.skipped
    ]
    return summarise(attempts, spots, skipped)


def _is_export(reader: FileReader) -> bool:
    with suppress(FabricwatchError):
        return sacct.is_export(decode(fresh.peek(HEAD))) if (fresh := reader.reopen()) else False
    return False


def _export(path: Path, name: str, config: Config) -> sacct.Export:
    return sacct.read_export(decode(read_whole(path, sacct.MAX_BYTES)), name, config.zone)


def _found_export(file: Input, config: Config) -> sacct.Export:
    try:
        return _export(Path(file.reader.path), file.name, config)
    except FabricwatchError as error:
        return sacct.Export([], [str(error)])
