"""What the probe's files prove: to one sidecar that sees all ranks, and to the fleet."""

import os
import signal

import pytest

from fabricwatch import events as e
from fabricwatch.fleet.verdict import Fleet
from fabricwatch.state.job import CLOSED
from support.fleet import nodes, remote_write, stores
from tests.probe import playing as p
from tests.probe.model import FAULTY, START, Model

NIC = f"node-{FAULTY} mlx5_{FAULTY} leaf:p{FAULTY}"


def cable(run):
    """Tells each engine what NCCL's log and the wiring would: which NIC a rank uses, and its switch port."""
    for rank, player in enumerate(run.players):
        host, pid = player.script.host, player.process.pid
        engine, at = run.sidecars.get(host, run.sidecar).engine, (run.now, host, f"{host}.log", 1, pid)
        engine.wire([e.Neighbour(None, None, "wiring", 0, "leaf", f"p{rank}", host, f"mlx5_{rank}")])
        engine.feed(
            [e.Setup(*at, "rdma_devices", f"mlx5_{rank}/IB"), e.Channel(*at, "NET/IB", 0, 1, "send", 0, True)]
        )


def place(found):
    return " ".join([*map(str, found.ranks), *found.hosts, *found.devices, *found.switch_ports])


def verdicts(incidents):
    return [(i.cause, i.reason, place(i.culprit), [place(lead) for lead in i.leads]) for i in incidents]


BOTH_ENDS = [NIC, "node-3 mlx5_3 leaf:p3"]
HANGS = {
    "gpu_stuck": ("rank_missing", "gpu_stuck", "2 node-2", []),
    "stops": ("rank_missing", "rank_behind", "2 node-2", []),
    "other_call": ("collective_mismatch", "different_calls", "2 node-2", []),
    "dead_connection": ("transport_error", "data_never_arrives", "", BOTH_ENDS),
    "no_credit": ("transport_error", "data_never_arrives", "", BOTH_ENDS),
    "dead_nic": ("link_fault", "data_never_arrives", NIC, []),
}
SLOWDOWNS = {
    "slow_connection": ("network_congestion", "slow_connection", "", BOTH_ENDS),
    "slow_nic": ("network_congestion", "slow_connection", NIC, []),
}


@pytest.mark.parametrize("fault", HANGS)
def test_a_hang_is_placed_within_ten_seconds_under_graphs(build, tmp_path, fault):
    model = Model(fault, graphs=True)
    with p.Run(build, tmp_path, model.ranks) as run:
        cable(run)
        assert verdicts(run.until(model.fault_at + 10).incidents) == [HANGS[fault]]


@pytest.mark.parametrize("fault", SLOWDOWNS)
def test_a_slowdown_names_the_connection_that_waits_on_the_wire(build, tmp_path, fault):
    with p.Run(build, tmp_path, Model(fault, steps=70, bad_step=40, graphs=True).ranks) as run:
        cable(run)
        assert verdicts(run.until(run.last).incidents) == [SLOWDOWNS[fault]]


@pytest.mark.parametrize(
    ("sign", "cause"), [(signal.SIGSTOP, "rank_missing"), (signal.SIGKILL, "rank_crashed")]
)
def test_a_frozen_or_dead_process_is_not_taken_for_its_nic(build, tmp_path, sign, cause):
    model = Model("dead_nic")
    with p.Run(build, tmp_path, model.ranks) as run:
        run.until(run.last + 1)
        process = run.players[FAULTY].process
        process.send_signal(sign)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        (incident,) = run.until(model.fault_at + 10).incidents
        process.kill()
    assert (incident.cause, incident.culprit.ranks) == (cause, [FAULTY])


def test_a_rank_that_exits_after_its_timeout_is_no_culprit(build, tmp_path):
    with p.Run(build, tmp_path, Model("stops").ranks) as run:
        sidecar = run.until(run.last + 20)
        (job,) = sidecar.engine.state.jobs.values()
        sidecar.engine.feed(
            [e.Timeout(run.now, None, min(job.sources), 1, 0, 0, 21, "ALLREDUCE", "timed out", waited=20)]
        )
        run.players[0].leave()
        assert verdicts(run.until(run.now + 5).incidents) == [HANGS["stops"]]


def test_a_next_stage_reopens_the_job_and_a_communicator_left_open_does_not(build, tmp_path):
    model = Model()
    with p.Run(build, tmp_path, model.ranks) as run:
        sidecar = run.until(run.last + 1)
        (job,) = sidecar.engine.state.jobs.values()
        sidecar.engine.feed([e.JobEnd(run.now, None, min(job.sources), 1, "exited", CLOSED)])
        run.until(run.now + 20)
        assert (bool(job.end), sidecar.alerts) == (True, [])
        model.ranks[0].add(0, run.now, p.INIT, 0xE0, 4, 4, 0)
        run.until(run.now + 1)
        assert not job.end


def with_unreported_call(callers):
    """Ranks 0 to 2 are in a call that reports no kernel, with an AllReduce queued behind it. Rank 3 is in that."""
    model = Model(steps=20)
    for rank in model.ranks:
        unreported = rank.add(0, START, p.INIT, 0xD0, 3, 3, rank.rank) if rank.rank < 3 else None
        if rank.rank in callers:
            rank.queue(model.time, unreported, "AllGather")
            rank.queue(model.time, rank.world, "AllReduce")
    last = model.ranks[3]
    last.kernel(model.time, None, last.world, last.queue(model.time, last.world, "AllReduce"))
    return model


@pytest.mark.parametrize(("callers", "accused"), [([0, 1], [2]), ([0, 1, 2], [])])
def test_gpus_that_wait_in_an_unreported_kernel_are_not_called_stuck(build, tmp_path, callers, accused):
    with p.Run(build, tmp_path, with_unreported_call(callers).ranks) as run:
        (incident,) = run.until(run.last + 10).incidents
    assert (incident.culprit.ranks, incident.reason == "gpu_stuck") == (accused, False)


def test_ranks_that_leave_one_by_one_end_their_job_quietly(build, tmp_path):
    with p.Run(build, tmp_path, Model().ranks) as run:
        run.until(run.last + 1)
        for player in run.players:
            player.leave()
            run.until(run.now + 1)
        sidecar = run.until(run.now + 100)
    assert not sidecar.alerts
    assert [job.state for job in sidecar.engine.report().jobs] == ["exited"]


def test_a_nodes_own_sidecar_accuses_no_rank_that_waits_for_another_node(build, tmp_path):
    with p.Run(build, tmp_path, Model("gpu_stuck").ranks, apart=True) as run:
        run.until(run.last + 10)
    assert [[place(i.culprit) for i in sidecar.incidents] for sidecar in run.sidecars.values()] == [[""]] * 4


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with stores.prometheus(tmp_path_factory.mktemp("store"), *remote_write.PROMETHEUS_FLAGS) as url:
        yield url


def scraped(run, until):
    for second in range(run.start + 2, int(until) + 1, 2):
        run.until(second)
        for host, sidecar in run.sidecars.items():
            node = nodes.Node(host, [])
            node.engine = sidecar.engine
            yield second, host, node.series()


@pytest.mark.real_service
@pytest.mark.parametrize(("day", "fault"), list(enumerate([*HANGS, "slow_nic"])))
def test_the_fleet_gives_the_same_verdict_from_one_sidecar_on_each_host(
    build, prometheus, tmp_path, day, fault
):
    start, is_hang = (int(os.path.getmtime(tmp_path)) // 86400 - 30 + 2 * day) * 86400, fault in HANGS
    model = Model(fault, start=start) if is_hang else Model(fault, steps=130, bad_step=80, start=start)
    with p.Run(build, tmp_path, model.ranks, apart=True) as run:
        cable(run)
        remote_write.load(prometheus, remote_write.columns(scraped(run, run.last + 12 * is_hang)))
    report = Fleet(prometheus, nodes.CONFIG).judge(run.now).report
    assert verdicts(report.incidents) == [(HANGS | SLOWDOWNS)[fault]]
