"""Finds the hosts that have more unexplained failures than their share of jobs predicts.

A host that is in many jobs is in many failures, so each is compared with all the others:

1. A job's risk is fitted from the week itself: so much for each job, each of its hosts and each host-hour. A user
   or a partition whose jobs fail more often *elsewhere* raises it.
2. Given how many jobs failed in all, a sound host's count follows Fisher's noncentral hypergeometric law. A host
   that is in every job has all the failures, and that is no surprise.
3. A host's ``chance`` is the probability that any host stands out as much. It is Bonferroni's sum, taken over the
   values that each host can really reach, since counts are small.
4. The worst host is named if its chance is low. Its jobs are then set aside, which clears the hosts that merely
   shared them, and the rest are tested again.

Hosts with the same jobs are tested as one. Those that explain the same failures just as well are named together,
and those that come close are mentioned without being accused.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

LEVEL = 0.04  # the chance below which a host is named
LEAST_FAILURES = 3
TIED, CLOSE = 1.1, 20  # times less likely than the worst host
SHARED = 0.75  # of its failures, that such a rival must have had too
PRIOR_FAILURES = 2  # steadies the rate of a user with few jobs
LEAST_RISK, MOST_RISK = 0.25, 0.95  # as a share of the mean risk; as a probability
FITTING_ROUNDS = 40

Array = NDArray[Any]


class Trial(NamedTuple):
    """A job that either survived its hosts, or failed for no known reason."""

    hosts: Sequence[str]  # those that it speaks for or against
    size: int  # all its hosts
    hours: float | None
    failed: bool
    user: str | None = None
    partition: str | None = None
    has_log: bool = True  # without one, its owner's errors look unexplained too


class Standing(NamedTuple):
    trials: int
    failures: int
    expected: float
    chance: float
    group: list[str]  # of a suspect: the hosts that are named together, with this one
    close: list[str]  # of a suspect: those that would explain its failures almost as well


class _Test(NamedTuple):
    """Each array has a value for each unit."""

    trials: Array
    failures: Array
    expected: Array
    tail: Array
    chance: Array

    def worst(self) -> int | None:
        """Returns the unit that stands out most, if one does enough."""
        stands_out = (self.failures >= LEAST_FAILURES) & (self.chance <= LEVEL)
        return int(np.where(stands_out, self.tail, np.inf).argmin()) if stands_out.any() else None


def standings(trials: Sequence[Trial]) -> dict[str, Standing]:
    jobs_of: dict[str, list[int]] = {}
    for job, trial in enumerate(trials):
        for host in trial.hosts:
            jobs_of.setdefault(host, []).append(job)
    alike: dict[tuple[int, ...], list[str]] = {}
    for host in sorted(jobs_of):
        alike.setdefault(tuple(jobs_of[host]), []).append(host)
    if not alike:
        return {}
    units, week = list(alike.values()), _Week(trials, list(alike))
    first = test = week.test()
    named: dict[int, Standing] = {}
    while (worst := test.worst()) is not None:
        tied = week.rivals(test, worst, TIED)
        close = [unit for unit in week.rivals(test, worst, CLOSE) if unit not in tied]
        group, near = (sorted(host for unit in some for host in units[unit]) for some in (tied, close))
        for unit in tied:
            named.setdefault(unit, _standing(first, test, unit)._replace(group=group, close=near))
        week.set_aside(worst)
        test = week.test()
    return {
        host: named.get(unit) or _standing(first, test, unit)
        for unit, hosts in enumerate(units)
        for host in hosts
    }


def _standing(first: _Test, latest: _Test, unit: int) -> Standing:
    counts = int(first.trials[unit]), int(first.failures[unit])
    return Standing(*counts, float(first.expected[unit]), min(1.0, float(latest.chance[unit])), [], [])


class _Week:
    """Which unit of hosts ran which job, as two arrays with an entry for each such pair."""

    def __init__(self, trials: Sequence[Trial], jobs_of_units: list[tuple[int, ...]]) -> None:
        self._units = len(jobs_of_units)
        self._job = np.concatenate([np.array(jobs) for jobs in jobs_of_units])
        self._unit = np.repeat(np.arange(self._units), [len(jobs) for jobs in jobs_of_units])
        frame = pd.DataFrame(trials)
        size, hours = frame["size"].to_numpy(float), frame["hours"].astype(float)
        host_hours = size * hours.fillna(hours.median() if hours.notna().any() else 0).to_numpy()
        self._features = np.stack(
            [np.ones(len(frame)), size, host_hours, ~frame["has_log"].to_numpy()], axis=1
        )
        self._crowds = [pd.factorize(frame[name], use_na_sentinel=False)[0] for name in ("user", "partition")]
        self._failed, self._counts = frame["failed"].to_numpy(bool), np.ones(len(frame), bool)
        self._log_factorial = np.concatenate([[0.0], np.cumsum(np.log(np.arange(1, len(frame) + 1)))])

    def set_aside(self, unit: int) -> None:
        self._counts[self._job[self._unit == unit]] = False

    def rivals(self, test: _Test, unit: int, odds: float) -> list[int]:
        """Returns the units that explain its failures about as well, with itself."""
        its_jobs = np.zeros(len(self._failed), bool)
        its_jobs[self._job[self._unit == unit]] = True
        shared = self._per_unit((its_jobs & self._failed & self._counts)[self._job])
        is_rival = (test.tail <= odds * test.tail[unit]) & (shared >= SHARED * test.failures[unit])
        return [int(rival) for rival in np.flatnonzero(is_rival)]

    def _per_unit(self, values: Array) -> Array:
        return np.bincount(self._unit, values, self._units)

    def test(self) -> _Test:
        failed = self._failed & self._counts
        jobs, total = int(self._counts.sum()), int(failed.sum())
        trials, failures = (self._per_unit(of[self._job]).astype(int) for of in (self._counts, failed))
        if not total:
            return _Test(trials, failures, np.zeros(self._units), np.ones(self._units), np.ones(self._units))
        risk = self._risk(failed)
        factor = np.max([self._factor(crowd, risk, failed) for crowd in self._crowds], axis=0)
        inside = self._per_unit(risk[self._job] * factor) / np.maximum(trials, 1)
        outside = (risk.sum() - self._per_unit(risk[self._job])) / np.maximum(jobs - trials, 1)
        law = self._law(trials, jobs, total, _log_odds(inside) - _log_odds(outside))
        tails = np.cumsum(law[:, ::-1], axis=1)[:, ::-1]
        tail = tails[np.arange(self._units), failures]
        # The probability of all outcomes, of all units, that are as extreme.
        order = np.argsort(tails, axis=None)
        reached = np.searchsorted(tails.ravel()[order], tail * (1 + 1e-9), side="right")
        chance = np.cumsum(law.ravel()[order])[reached - 1]
        return _Test(trials, failures, law @ np.arange(law.shape[1]), tail, chance)

    def _risk(self, failed: Array) -> Array:
        """Fits each job's expected number of failures, as a sum of its features with weights that are not negative."""
        features = self._features * self._counts[:, None]
        features = features[:, features.sum(axis=0) > 0]
        features /= features.sum(axis=0)
        shares, of_failures = np.ones(features.shape[1]), features[failed]
        for _ in range(FITTING_ROUNDS):
            shares *= (of_failures / (of_failures @ shares)[:, None]).sum(axis=0)
        risk: Array = np.maximum(features @ shares, LEAST_RISK * failed.sum() / self._counts.sum())
        risk *= self._counts
        return risk

    def _factor(self, crowd: Array, risk: Array, failed: Array) -> Array:
        """Returns for each pair how much more often the job's user, or partition, fails away from that unit."""
        of_pair = crowd[self._job]
        cell = pd.factorize(self._unit * len(crowd) + of_pair)[0]
        seen, expected = (
            np.bincount(crowd, values)[of_pair] - np.bincount(cell, values[self._job])[cell] + PRIOR_FAILURES
            for values in (failed, risk)
        )
        factor: Array = np.maximum(1, seen / expected)
        return factor

    def _law(self, trials: Array, jobs: int, total: int, log_odds: Array) -> Array:
        """Returns for each unit the probability of each number of failures, if it is sound."""
        counts, own = np.arange(min(trials.max(), total) + 1), trials[:, None]
        logs = self._ways(own, counts) + self._ways(jobs - own, total - counts) + counts * log_odds[:, None]
        law: Array = np.exp(logs - logs.max(axis=1, keepdims=True))
        law /= law.sum(axis=1, keepdims=True)
        return law

    def _ways(self, of: Array, chosen: Array) -> Array:
        """Returns the logarithm of the binomial coefficient."""
        table = self._log_factorial
        return np.where(chosen <= of, table[of] - table[chosen] - table[np.maximum(of - chosen, 0)], -np.inf)


def _log_odds(risk: Array) -> Array:
    risk = np.clip(risk, 1e-9, MOST_RISK)
    odds: Array = np.log(risk / (1 - risk))
    return odds
