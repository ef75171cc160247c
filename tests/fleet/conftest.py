import itertools
import time

import pytest

from fabricwatch.fleet.verdict import Fleet
from fabricwatch.simulate import Options, simulate
from support.fleet import nodes, remote_write, stores

DAY = 86400


class Past:
    """A real Prometheus, in whose past each test has days of its own."""

    def __init__(self, url):
        self.url, self.fleet = url, Fleet(url, nodes.CONFIG)
        self._days = itertools.count((int(time.time()) // DAY - 300) * DAY + 3600, 2 * DAY)

    def start(self):
        return next(self._days)

    def job(self, scenario, **options):
        usual = {"start": self.start(), "gpus": 2, "nics": False, "switches": False, "inspector": False}
        return simulate(scenario, Options(**usual | options))

    def load(self, scrapes):
        remote_write.load(self.url, found := remote_write.columns(scrapes))
        return found


@pytest.fixture(scope="session")
def past(tmp_path_factory):
    with stores.prometheus(tmp_path_factory.mktemp("past"), *remote_write.PROMETHEUS_FLAGS) as url:
        yield Past(url)


@pytest.fixture(scope="session")
def victoria(tmp_path_factory):
    with stores.victoria_metrics(tmp_path_factory.mktemp("victoria"), "-retentionPeriod=2y") as url:
        yield url
