"""Follows the files that globs name, by polling.

No one thing identifies a log. Names move on rotation, inodes are reused at once or change in a migration,
and many NCCL logs hold the same single line. An open descriptor is proof. Without one, a file must
hold the bytes read so far, and two of three must agree: the name, the inode, and those bytes being
too many for a banner. In doubt a file is read again from its start: lines may repeat, but are not skipped.

A folder can hold thousands of finished logs. So a poll looks only at the files that are awake: those that the
caller wants, those with something left to do, and the few that were written last. The rest wait for the next
scan, and the more files there are, the less often they are all scanned.
"""

import errno
import os
import random
import resource
import stat
from collections.abc import Callable, Sequence
from functools import cache
from heapq import nlargest
from itertools import count
from operator import attrgetter
from pathlib import Path

from fabricwatch.errors import reason
from fabricwatch.parsing.forms import Form
from fabricwatch.sources.logs.follow import Chunk, Follower, Key, Lost, Position, key_of
from fabricwatch.sources.logs.tail_glob import GONE, Listing, names_by_inode
from fabricwatch.text import printable

__all__ = ["Chunk", "Claims", "Lost", "Position", "Tailer"]

POLL_BUDGET = 4 << 20
FILE_BUDGET = 1 << 20
GRACE = 5.0  # how long a rotated or deleted file may be quiet before it is let go
_LEAST_SHARE = 64 << 10
_COST_OF_A_FILE = 16 << 10  # a new one takes the caller about as much work and memory as this many bytes
_SCAN_EVERY = (1.5, 2.5)  # jitter keeps the nodes of a job from listing a shared folder together
_SCANNED_PER_SECOND, _LONGEST_WITHOUT_SCAN = 200, 60
_ALWAYS_AWAKE = 16
_DISTINCTIVE = 128

_Found = dict[Key, tuple[str, os.stat_result]]

# Shared, so that the streams of two tailers in one process never collide.
_streams = count(1)


class Claims:
    """Shared by the tailers of one process, so that a file that links lead two of them to is read once."""

    def __init__(self, tailers: int = 1) -> None:
        self.tailers = tailers
        self._owners: dict[Key, object] = {}

    def take(self, key: Key, owner: object) -> bool:
        return self._owners.setdefault(key, owner) is owner

    def keep_only(self, keys: set[Key], owner: object) -> None:
        for key, holder in self._owners.copy().items():
            if holder is owner and key not in keys:
                del self._owners[key]


class Tailer:
    """Not thread-safe, except that any thread may call ``rescan``, set ``wanted`` and read the public attributes.

    Only ``poll`` and ``close`` touch the file system. The first poll decides what is backlog.
    """

    def __init__(
        self,
        globs: Sequence[str],
        positions: Sequence[Position] = (),
        *,
        exclude: Sequence[Path] = (),
        problem: Callable[[str], None],
        claims: Claims | None = None,
    ) -> None:
        self.behind = False
        self.lagging: frozenset[str] = frozenset()  # the sources that may hold unread lines
        self.backlog: frozenset[str] = frozenset()  # those whose unread lines are from before the first poll
        self.has_unopened = False  # whether nothing at all has been read of one of those
        self.wanted: frozenset[str] = frozenset()  # the sources whose new lines must be seen at once
        self.files = 0
        self.unreadable: dict[str, str] = {}
        self.skipped: dict[str, Form] = {}  # the files of forms that are not followed
        self._globs = tuple(globs)
        self._exclude = tuple(exclude)
        self._problem = problem
        self._followers = [
            Follower(saved, _streams, problem, backlog=True)
            for saved in positions
            if 0 <= saved.offset < 2**62 and "\0" not in saved.path
        ]
        self._claims = claims or Claims()
        for follower in self._followers:
            self._claims.take(follower.key, self)
        self._open: set[Follower] = set()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        share = limit // (4 * self._claims.tailers)
        self._max_open = 256 if limit == resource.RLIM_INFINITY else min(256, share)
        self._listing = Listing(())
        self._starting = self._scan_wanted = True
        self._check_at = self._scan_at = 0.0
        self._awake, self._woken_for = self._followers, self.wanted

    def poll(self, now: float) -> list[Chunk]:
        """What is new, older streams first. ``now`` is monotonic seconds."""
        if is_check := now >= self._check_at:
            self._check_at = now + random.uniform(*_SCAN_EVERY)
        before, self._woken_for = self._woken_for, self.wanted
        if not self._woken_for <= before:
            self._choose_awake(self._followers)
        elif is_check:
            self._choose_awake(self._awake)
        for follower in self._awake:
            self._look(follower, now)
        is_due = is_check and (self._check_at >= self._scan_at or self._listing.is_outdated())
        if is_scan := self._scan_wanted or is_due:
            self._scan(now)
        chunks: list[Chunk] = []
        was_busy = is_scan or not all(follower.is_at_rest for follower in self._awake)
        self._read(now, chunks)
        self._retire(now, chunks)
        self._report(recount=was_busy)
        return sorted(chunks, key=lambda chunk: chunk.stream)

    def positions(self) -> list[Position]:
        """Where a new tailer would go on, right after the last line that ``poll`` returned."""
        return [follower.position() for follower in self._followers if not follower.skipped]

    def rescan(self) -> None:
        """Makes the next poll look for new files."""
        self._scan_wanted = True

    def close(self) -> None:
        while self._open:
            self._open.pop().close()

    def _choose_awake(self, among: list[Follower]) -> None:
        wanted = self._woken_for
        latest = set(nlargest(_ALWAYS_AWAKE, among, key=attrgetter("mtime")))
        self._awake = [f for f in among if f in latest or f.source in wanted or not f.is_at_rest]

    def _look(self, follower: Follower, now: float) -> None:
        try:
            if follower.location is None:
                if follower.fd is not None:
                    follower.observe(os.fstat(follower.fd))
                return
            status = os.stat(follower.location)
            if key_of(status) == follower.key and stat.S_ISREG(status.st_mode):
                follower.observe(status)
                return
        except GONE:
            pass
        except OSError as error:
            follower.error = reason(error)
            return
        follower.location, follower.matched, follower.active_at = None, False, now
        self._scan_wanted = True

    def _scan(self, now: float) -> None:
        for follower in set(self._followers).difference(self._awake):
            self._look(follower, now)
        self._scan_wanted = False
        listing = self._listing = Listing(self._globs)
        self._scan_at = now + min(len(listing.paths) / _SCANNED_PER_SECOND, _LONGEST_WITHOUT_SCAN)
        found = self._unclaimed(listing)
        # From the strongest evidence to the weakest, so that a weak claim takes nobody else's file.
        for follower in self._followers:
            if not follower.matched and follower.key in found:
                path, status = found[follower.key]
                same = follower.fd is not None or printable(path) == follower.source
                if same or _recognises(follower, path, status):
                    follower.move(*found.pop(follower.key), matched=True)
        self._find_renamed(found, now)
        self._find_migrated(found)
        if self._starting:
            for follower in self._followers:
                follower.active_at = now
                if _lost(follower) and any(map(Path(follower.source).is_relative_to, listing.errors)):
                    # Its position is kept until its folder can be read.
                    follower.location, follower.matched = follower.source, True
        for key, (path, status) in found.items():
            start = Position(printable(path), *key, offset=0, line=1, head=0, before=0)
            follower = Follower(start, _streams, self._problem, backlog=self._starting)
            follower.move(path, status, matched=True)
            follower.active_at = now
            self._followers.append(follower)
        self._claims.keep_only({follower.key for follower in self._followers}, self)
        self._starting = False
        self._choose_awake(self._followers)

    def _unclaimed(self, listing: Listing) -> _Found:
        """The listed files that are not being followed under a matching name, each once."""
        names = {follower.location for follower in self._followers if follower.matched}
        keys = {follower.key for follower in self._followers if follower.matched}
        excluded = [os.path.realpath(path) for path in self._exclude]
        found: _Found = {}
        for path in sorted((path for path in listing.paths if path not in names), key=os.path.islink):
            try:
                status = os.stat(path)
            except GONE:
                continue
            except OSError as error:
                listing.errors[path] = reason(error)
                continue
            if not stat.S_ISREG(status.st_mode):
                if path in listing.named:
                    listing.errors[path] = "not a regular file"
            elif key_of(status) not in keys:
                real = Path(os.path.realpath(path))
                ours = any(real.is_relative_to(own) for own in excluded)
                if not ours and self._claims.take(key_of(status), self):
                    found.setdefault(key_of(status), (path, status))
        return found

    def _find_renamed(self, found: _Found, now: float) -> None:
        """Looks beside its old name for a file that was rotated while it was closed."""
        folder = cache(names_by_inode)
        taken = {follower.key for follower in self._followers if not _lost(follower)}
        for follower in filter(_lost, self._followers):
            old = os.path.realpath(follower.source)
            path = folder(os.path.dirname(old)).get(follower.key[1])
            if path is None or path == old:  # not renamed: the globs have changed, or its device has
                continue
            try:
                status = os.stat(path)
            except OSError:
                continue
            key = key_of(status)
            if key not in taken and stat.S_ISREG(status.st_mode) and _recognises(follower, path, status):
                taken.add(key)
                matched = key in found
                follower.move(*found.pop(key, (path, status)), matched=matched)
                follower.has_gap = _was_rotated_again(old, status, folder(os.path.dirname(old)), found)
                follower.active_at = now

    def _find_migrated(self, found: _Found) -> None:
        """Recognises a file that kept its name and content but not its inode or device."""
        keys = {printable(path): key for key, (path, _) in found.items()}
        for follower in self._followers:
            if follower.location is None and (key := keys.get(follower.source)) and key in found:
                path, status = found[key]
                if not _lives_elsewhere(follower, status) and _recognises(follower, path, status):
                    follower.move(*found.pop(key), matched=True)

    def _read(self, now: float, chunks: list[Chunk]) -> None:
        due = [follower for follower in self._awake if not _lost(follower) and follower.due(now)]
        elders = _elders(due)
        due.sort(key=lambda follower: (len(elders[follower]), follower.read_at))
        busy = sum(follower.unread for follower in due)
        share = min(max(POLL_BUDGET // max(busy, 1), _LEAST_SHARE), FILE_BUDGET)
        left = POLL_BUDGET
        for follower in due:
            # Calls are compared by their position, so a rotated file's lines must all come first.
            if left <= 0 or any(elder.behind for elder in elders[follower]):
                follower.behind = follower.unread
                continue
            try:
                is_new = not follower.offset
                spent = follower.read(now, min(share, left), chunks)
                left -= max(spent, _COST_OF_A_FILE) if spent and is_new else spent
                follower.error = None
            except OSError as error:
                follower.error = reason(error)
                follower.close()  # a stale handle heals by opening the name again
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self._close_idle(0)
            if follower.fd is None:
                self._open.discard(follower)
            else:
                self._open.add(follower)
                if len(self._open) > self._max_open:
                    self._close_idle(self._max_open * 3 // 4)

    def _close_idle(self, keep: int) -> None:
        # A file without a name could not be opened again.
        named = [follower for follower in self._open if follower.location is not None]
        named.sort(key=lambda follower: follower.active_at)
        for follower in named[: len(self._open) - keep]:
            follower.close()
            self._open.remove(follower)

    def _retire(self, now: float, chunks: list[Chunk]) -> None:
        gone = set()
        for follower in self._awake:
            drained = follower.read_at == now and not follower.behind and now - follower.active_at >= GRACE
            if follower.matched or not (drained or _lost(follower)):
                continue
            if follower.unread:
                self._problem("lost_file")
            heirs = (other for other in self._awake if other.matched and other.source == follower.source)
            follower.let_go(chunks, is_continued=any(heir.offset for heir in heirs))
            self._open.discard(follower)
            gone.add(follower)
        if gone:
            self._followers = [follower for follower in self._followers if follower not in gone]
            self._choose_awake(self._followers)
            self._count()

    def _report(self, recount: bool) -> None:
        unreadable = {printable(path): why for path, why in self._listing.errors.items()}
        unreadable |= {follower.source: follower.error for follower in self._awake if follower.error}
        for _ in unreadable.keys() - self.unreadable.keys():
            self._problem("unreadable")
        self.unreadable = unreadable
        self.behind = any(follower.behind for follower in self._awake)
        self.lagging = frozenset(f.source for f in self._awake if f.behind or f.error)
        self.backlog = frozenset(follower.source for follower in self._awake if follower.in_backlog)
        self.has_unopened = any(follower.in_backlog and not follower.offset for follower in self._awake)
        if recount:
            self._count()

    def _count(self) -> None:
        self.skipped = {follower.source: follower.form for follower in self._followers if follower.skipped}
        self.files = sum(not (follower.skipped or follower.error) for follower in self._followers)


def _lost(follower: Follower) -> bool:
    return follower.location is None and follower.fd is None


def _elders(followers: Sequence[Follower]) -> dict[Follower, tuple[Follower, ...]]:
    """For each file, those that had its name before it."""
    by_name: dict[str, tuple[Follower, ...]] = {}
    elders = {}
    for follower in followers:
        elders[follower] = by_name.get(follower.first_name, ())
        by_name[follower.first_name] = (*elders[follower], follower)
    return elders


def _recognises(follower: Follower, path: str, status: os.stat_result) -> bool:
    old, new = (os.path.basename(os.path.realpath(name)) for name in (follower.source, path))
    same_name = printable(path) == follower.source or new.startswith((old + ".", old + "-"))
    if same_name + (status.st_ino == follower.key[1]) + (follower.offset >= _DISTINCTIVE) < 2:
        return False
    try:
        return follower.is_at(path, status)
    except OSError:
        return True  # the first read that succeeds checks the content, and starts again if it differs


def _was_rotated_again(name: str, status: os.stat_result, beside: dict[int, str], found: _Found) -> bool:
    """Says whether a later rotation of a log lies beside the one that was being read, out of the globs' reach."""
    followed = {status.st_ino, *(inode for _, inode in found)}
    later = (
        p for inode, p in beside.items() if inode not in followed and p.startswith((name + ".", name + "-"))
    )
    try:
        return any(os.stat(path).st_mtime_ns > status.st_mtime_ns for path in later)
    except OSError:
        return True


def _lives_elsewhere(follower: Follower, candidate: os.stat_result) -> bool:
    if follower.fd is None:
        return False
    try:
        status = os.fstat(follower.fd)
    except OSError:
        return False
    return status.st_nlink > 0 and status.st_ino != candidate.st_ino
