import gc
import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Keeps the tests themselves out of garbage collections, whose pauses would look like a fake job's stall."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """No test sees the developer's settings or state."""
    for name in list(os.environ):
        if name.startswith(("FABRICWATCH_", "NCCL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With REQUIRE_REAL_SERVICES set, as in CI, a skipped real-service test is a failure."""
    report = yield
    if report.skipped and item.get_closest_marker("real_service") and os.environ.get("REQUIRE_REAL_SERVICES"):
        report.outcome = "failed"
        report.longrepr = f"a real-service test was skipped: {report.longrepr}"
    return report
