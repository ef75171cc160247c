"""For how long the engine has had a job in view. Silence proves nothing beyond that."""

from collections.abc import Callable

from fabricwatch.state.job import Job


class Sight:
    """The driver says what it has read."""

    def __init__(self) -> None:
        # A live driver sets these. It sees nothing before the watch, or while lines lie unread.
        self.watching_since = self.blind_until = 0.0
        self.read_until: dict[int, float] = {}  # by job: how far its own sources have been read
        # A replay sets this. It returns the time at which a job's files, and all that witness time passing, end.
        self.horizon: Callable[[Job], float] | None = None

    def clock(self, job: Job, now: float) -> float:
        """Returns the job's own present. Another job's log that goes on says nothing about this one."""
        return min(now, self.horizon(job)) if self.horizon else now

    def seen_until(self, job: Job, now: float) -> float:
        now = self.clock(job, now)
        return now if job.stalled_at else min(now, max(0.0, self.read_until.get(job.key, now)))

    def watched_until(self, job: Job, now: float) -> float:
        """Returns the time before which any progress has been seen."""
        in_backlog = self.blind_until >= now and not job.stalled_at
        return job.last_active if in_backlog else self.seen_until(job, now)
