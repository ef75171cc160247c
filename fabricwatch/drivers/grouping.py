"""Splits saved files into bundles that have nothing to do with each other, so that each is judged by itself.

Unrelated jobs then give together exactly what they give apart, and a tree costs what its jobs cost.

Files are linked by a communicator, a scheduler's id, a name that differs only in its ending, or a process.
A folder links all that it holds, unless something shows that it holds several jobs. A wrong split would hide
evidence, so where files may belong to several jobs, those stay in one bundle and the engine sorts them. It is
told which outputs are strangers: they share only a folder, and that folder holds several jobs.
"""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import tzinfo
from itertools import pairwise

from fabricwatch.drivers.fingerprints import Fingerprint, fingerprints
from fabricwatch.errors import FabricwatchError
from fabricwatch.sources.logs.files import BLOCK, FileReader
from fabricwatch.sources.logs.inflate import Damaged
from fabricwatch.sources.logs.unpack import Input
from fabricwatch.state import naming

STARTS_APART = 600  # seconds between the first lines of two runs of one program
MAX_COMPARED = 8  # files that begin alike, with which another is compared


def bundles(
    files: Sequence[Input], zone: tzinfo | None, is_telemetry: Callable[[Input], bool], cores: int = 1
) -> list[list[Input]]:
    """Returns the bundles, each without second copies of a log and with rotated parts oldest first."""
    if len(files) <= 1:
        return [list(files)]
    prints = fingerprints(files, zone, cores)
    links = _Links(files, prints, is_telemetry)
    # Nothing can be known of a pipe before it is read.
    found = (
        links.bundles()
        if all(file.reader.size() is not None for file in files)
        else [list(range(len(files)))]
    )
    files = [file._replace(family=links.families.get(at)) for at, file in enumerate(files)]
    return [_oldest_first(_without_copies([(files[at], prints[at]) for at in bundle])) for bundle in found]


class _Links:
    """Which files are linked, as a union-find over their indexes."""

    def __init__(
        self, files: Sequence[Input], prints: list[Fingerprint], is_telemetry: Callable[[Input], bool]
    ) -> None:
        self._files, self._prints, self._is_telemetry = files, prints, is_telemetry
        self._paths = [os.path.abspath(file.name) for file in files]
        self._parents = list(range(len(files)))
        self._probed: set[int] = set()
        self.families: dict[int, int] = {}  # see ``Input.family``

    def _root(self, at: int) -> int:
        while (parent := self._parents[at]) != at:
            self._parents[at] = self._parents[parent]
            at = parent
        return at

    def _link(self, indexes: Iterable[int]) -> None:
        for one, other in pairwise(indexes):
            self._parents[self._root(other)] = self._root(one)

    def _link_by(self, keys: Callable[[int], Iterable[Hashable]]) -> None:
        first: dict[Hashable, int] = {}
        for at in range(len(self._files)):
            for key in keys(at):
                self._link([first.setdefault(key, at), at])

    def _clusters(self, indexes: Iterable[int]) -> list[list[int]]:
        found: dict[int, list[int]] = {}
        for at in indexes:
            found.setdefault(self._root(at), []).append(at)
        return list(found.values())

    def bundles(self) -> list[list[int]]:
        prints, everything = self._prints, range(len(self._files))
        self._link_by(lambda at: [naming.stem(self._paths[at])])
        self._link_by(
            lambda at: [number] if (number := prints[at].number) and naming.is_distinctive(number) else []
        )
        self._link_by_communicator()
        self._link_by_process()
        folders: dict[str, list[int]] = {}
        top = os.path.commonpath([os.path.dirname(path) for path in self._paths])
        for at, path in enumerate(self._paths):
            while path != top:
                folders.setdefault(path := os.path.dirname(path), []).append(at)
        for folder in sorted(folders, key=len, reverse=True):
            self._link_within(folder, self._clusters(folders[folder]))
        return self._clusters(everything)

    def _link_by_communicator(self) -> None:
        """Links the files that name one communicator.

        An id can repeat between jobs, so it does not link files that have other scheduler's ids.
        """
        owner: dict[str, str] = {}
        for found in self._prints:
            for name in found.ids if found.number else ():
                owner.setdefault(name, found.number or "")
        self._link_by(
            lambda at: [(name, self._prints[at].number or owner.get(name)) for name in self._prints[at].ids]
        )

    def _link_by_process(self) -> None:
        """Links the files that name one process.

        Pids repeat in containers, so a process links only files with no Init line, to the nearest that has one.
        """
        logs: dict[str | None, list[int]] = {}
        for at, found in enumerate(self._prints):
            if found.process and self._has_communicators(at):
                logs.setdefault(found.process, []).append(at)
        for at, found in enumerate(self._prints):
            if found.process in logs and not self._has_communicators(at):
                near = [
                    other
                    for other in logs[found.process]
                    if found.number in (None, self._prints[other].number)
                ]
                shared = {
                    len(os.path.commonpath([self._paths[at], self._paths[other]])): other for other in near
                }
                self._link([at, *([shared[max(shared)]] if shared else [])])

    def _has_communicators(self, at: int) -> bool:
        return bool(self._prints[at].ids) and self._prints[at].kind in ("nccl", "console")

    def _link_within(self, folder: str, clusters: list[list[int]]) -> None:
        if len(clusters) == 1:
            return
        here = [
            cluster
            for cluster in clusters
            if any(os.path.dirname(self._paths[at]) == folder for at in cluster)
        ]
        loose = (cluster for cluster in here if self._kinds(cluster) <= {"report", "timing"})
        is_crowded = self._are_several_jobs(clusters)
        # Every cluster is probed first, since one that turns out to be telemetry belongs to no family.
        shared = [self._is_shared(cluster) for cluster in clusters] if is_crowded else []
        for cluster in clusters if is_crowded and not self._may_be_one_jobs_own(clusters) else ():
            if "console" in self._kinds(cluster) and self.families.keys().isdisjoint(cluster):
                self.families |= dict.fromkeys(cluster, cluster[0])
        if not is_crowded or any(loose) or any(shared):
            self._link(cluster[0] for cluster in clusters)
            return
        # NCCL's own files, dumps and the trainers' logs beside them can only be matched by their times.
        bare = [cluster for cluster in clusters if "console" not in self._kinds(cluster)]
        consoles = [cluster for cluster in here if self._may_lack_a_part(cluster)]
        self._link(cluster[0] for cluster in (bare + consoles if bare and consoles else []))

    def _may_be_one_jobs_own(self, clusters: list[list[int]]) -> bool:
        """Says whether these hold NCCL's own files of just one job. Its ranks may then write to several streams."""
        with_calls = [cluster for cluster in clusters if any(map(self._has_communicators, cluster))]
        numbers = {self._prints[at].number for cluster in clusters for at in cluster} - {None}
        return len(with_calls) == 1 and "console" not in self._kinds(with_calls[0]) and not numbers

    def _may_lack_a_part(self, cluster: list[int]) -> bool:
        """Says whether these are a job's output with no Init line."""
        prints = [self._prints[at] for at in cluster]
        return not any(map(self._has_communicators, cluster)) and any(
            found.kind == "console" for found in prints
        )

    def _kinds(self, cluster: list[int]) -> set[str]:
        return {self._prints[at].kind for at in cluster}

    def _is_shared(self, cluster: list[int]) -> bool:
        """Says whether the files are all telemetry, which is about every job around it."""
        for at in cluster:
            found = self._prints[at]
            is_plain = found.kind == "console" and not (
                found.number or found.ids or found.ranks or found.process
            )
            if is_plain and at not in self._probed and self._is_telemetry(self._files[at]):
                found.kind = "telemetry"
            self._probed.add(at)
            if found.kind != "telemetry":
                return False
        return True

    def _are_several_jobs(self, clusters: list[list[int]]) -> bool:
        """Says whether two of these clusters each have something that a job has only once."""
        if sum(any(map(self._has_communicators, cluster)) for cluster in clusters) > 1:
            return True
        said: dict[Hashable, tuple[int, object]] = {}
        for index, cluster in enumerate(clusters):
            for at in cluster:
                if any(
                    _differ(said.setdefault(key, (index, value)), (index, value))
                    for key, value in self._claims(at)
                ):
                    return True
        return False

    def _claims(self, at: int) -> Iterable[tuple[Hashable, object]]:
        found = self._prints[at]
        yield from found.ranks.items()
        if found.number:
            yield "number", found.number
        if found.started:
            yield re.sub(r"\d+", "#", os.path.basename(self._paths[at])), found.started


def _differ(first: tuple[int, object], second: tuple[int, object]) -> bool:
    (one_cluster, one), (other_cluster, other) = first, second
    if isinstance(one, float) and isinstance(other, float):
        return one_cluster != other_cluster and abs(one - other) > STARTS_APART
    return one_cluster != other_cluster and one != other


def _without_copies(files: list[tuple[Input, Fingerprint]]) -> list[Input]:
    """Leaves out each log that is the same as another, or the beginning of another."""
    alike: dict[tuple[int, str, str | None], list[Input]] = {}
    copies = set()
    for file, found in sorted(files, key=lambda each: (each[0].name.count("/"), len(each[0].name))):
        # A report or a sample that says the same again, under another name, shows that nothing has moved.
        name = naming.unrotated(os.path.basename(file.name)) if found.kind in ("report", "telemetry") else ""
        kept = alike.setdefault((found.head, name, file.reader.host), [])
        for other in [other for other in kept[-MAX_COMPARED:] if not naming.are_parts(file.name, other.name)]:
            if shorter := _shorter_if_alike(file, other):
                copies.add(shorter.name)
        kept[:] = [each for each in (*kept[-MAX_COMPARED:], file) if each.name not in copies]
    return [file for file, _ in files if file.name not in copies]


def _shorter_if_alike(one: Input, other: Input) -> Input | None:
    """Returns the file that is the other's beginning, or the first if they are the same."""
    readers: list[FileReader] = list(filter(None, (one.reader.reopen(), other.reader.reopen())))
    with suppress(FabricwatchError, Damaged):
        while len(readers) > 1:
            mine, theirs = (reader.peek(BLOCK) for reader in readers)
            size = min(len(mine), len(theirs))
            if mine[:size] != theirs[:size] or any(reader.damage for reader in readers):
                return None
            if size < BLOCK:
                return one if len(mine) == size else other
            for reader in readers:
                reader.skip(size)
    return None


def _oldest_first(files: list[Input]) -> list[Input]:
    """Puts a log's rotated parts before it. Lines with no time are read in the order of their files."""
    places: dict[str, int] = {}
    for file in files:
        places.setdefault(naming.unrotated(file.name), len(places))
    return sorted(files, key=lambda file: (places[naming.unrotated(file.name)], naming.age(file.name)))
