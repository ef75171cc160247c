"""For how long the engine has had a job in view. Silence proves nothing beyond that."""

import math
from collections.abc import Callable

from fabricwatch.state.job import Job


class Sight:
    """The driver says what it has read."""

    def __init__(self) -> None:
        # A live driver sets these. It sees nothing before the watch, or until it has opened every file.
        self.watching_since = self.blind_until = 0.0
        self.read_until: dict[int, float] = {}  # by job: how far its own sources have been read
        self.backlog_until: dict[int, float] = {}  # by job: until when its old lines lay unread
        self.is_behind = False  # some log has unread lines, whether or not it is known to be a job's
        # A replay sets this. It returns the time at which a job's files, and all that witness time passing, end.
        self.horizon: Callable[[Job], float] | None = None

    def clock(self, job: Job, now: float) -> float:
        """Returns the job's own present. Another job's log that goes on says nothing about this one."""
        return min(now, self.horizon(job)) if self.horizon else now

    def blind_until_for(self, job: Job) -> float:
        """Returns the time until which the job may have been half known. A backlog blinds only its own job."""
        return max(self.blind_until, self.backlog_until.get(job.key, 0))

    def lags(self, job: Job) -> bool:
        """Says whether one of the job's logs has lines that could not be read yet, so that a stall would go unseen."""
        return self.read_until.get(job.key) == -math.inf

    def shift(self, delta: float) -> None:
        """Follows a jump of the clock."""
        self.watching_since += delta
        self.blind_until += delta
        self.backlog_until = {key: time + delta for key, time in self.backlog_until.items()}

    def seen_until(self, job: Job, now: float) -> float:
        now = self.clock(job, now)
        return now if job.stalled_at else min(now, max(0.0, self.read_until.get(job.key, now)))

    def watched_until(self, job: Job, now: float) -> float:
        """Returns the time before which any progress has been seen."""
        in_backlog = self.blind_until_for(job) >= now and not job.stalled_at
        return job.last_active if in_backlog else self.seen_until(job, now)
