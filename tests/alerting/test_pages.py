"""One fault is one page, however its verdict sharpens."""

import pytest

from fabricwatch.alerting.pages import PAGE, page_conditions, under_open_pages
from fabricwatch.config import Config
from fabricwatch.engine import Engine
from fabricwatch.events import Placement
from fabricwatch.state.alerts import Alerts
from fabricwatch.verdict import Incident, Suspects
from support.logs import T, job, read, tables

SLOWDOWNS = "compute_straggler", "network_congestion"
XID = "gpu-a01 kernel: NVRM: Xid (PCI:0000:5d:00): 79, GPU has fallen off the bus."


def test_a_hang_that_turns_out_to_be_a_failed_gpu_stays_one_page():
    engine, hang = Engine(Config(), tables()), job().replace("busId 5d000", "busId 1a000", 2).splitlines()
    placed = Placement(T, "gpu-a01", "job.log", 0, "node-7", "bert-worker-1", "ml", "bert", "ada")
    engine.feed([*read(*(line for line in hang if "Watchdog" not in line)), placed])
    changes = [alert for second in range(15, 100) for alert in engine.tick(T + second)]
    (xid,) = read(XID.replace("gpu-a01", "node-7"))
    xid.observed = T + 100
    engine.feed([xid])
    changes += [alert for second in range(100, 120) for alert in engine.tick(T + second)]

    (sent,) = (alert for alert in changes if alert.name == PAGE)
    assert sent.labels == {
        "job_id": "0xc4", "state": "stopped", "cause": "rank_missing", "reason": "rank_behind",
        "culprit": "rank 2 on node-7", "host": "node-7", "owner": "job", "action": "investigate",
        "workload": "bert", "namespace": "ml", "user": "ada",
    }  # fmt: skip
    (page,) = (alert for alert in engine.report().alerts if alert.name == PAGE)
    assert (page.state, page.labels, page.fired_at) == ("firing", sent.labels, sent.fired_at)
    expected = {"cause": "rank_crashed", "reason": "gpu_failed", "action": "drain", "pid": "4122"}
    assert page.annotations.items() >= expected.items()
    assert "Reason: gpu_failed; pod bert-worker-1; pid 4122. Drain the host" in page.summary


@pytest.mark.parametrize(
    ("first", "then", "changes"),
    [
        (["compute_straggler"], ["network_congestion"], []),
        (["rank_crashed"], ["rank_crashed", "link_fault"], []),
        (
            ["compute_straggler"],
            ["rank_crashed"],
            [("rank_crashed", "firing"), ("compute_straggler", "resolved")],
        ),
        (["rank_crashed"], [], [("rank_crashed", "resolved")]),
    ],
)
def test_only_a_slow_job_that_stops_pages_again(first, then, changes):
    alerts = Alerts()

    def update(causes, now):
        incidents = [
            Incident(
                cause,
                "proved",
                f"a {cause}",
                "Act.",
                [],
                Suspects([], [cause]),
                is_slowdown=cause in SLOWDOWNS,
            )
            for cause in causes
        ]
        return alerts.update(under_open_pages(list(page_conditions(incidents, "j")), alerts), now)

    update(first, 1)
    assert [(alert.labels["cause"], alert.state) for alert in update(then, 2)] == changes
    told = " ".join(firing.alert.summary for firing in alerts.firing.values())
    assert all(f"a {cause}" in told for cause in then)
