"""A job whose processes print their pod's name is joined to the node that the pod runs on."""

import os
import pwd
import socket
import threading
import time

import pytest

from fabricwatch.config import RunConfig
from fabricwatch.daemon.owners import Owners
from fabricwatch.daemon.placement import Placer
from fabricwatch.state.job import Job
from fabricwatch.state.processes import Process
from support.fake_job import FakeJob
from support.fake_sysfs import FakeSysfs
from support.logs import command
from support.services import wait_for

UID = "0b6f3c1e-52aa-4d0e-9c77-3f1a2b4c5d6e"
OWN_NAME = socket.gethostname().partition(".")[0]


def pod_log(pod):
    return f"var/log/pods/ml_{pod}_{UID}/main/0.log"


@pytest.fixture
def nic(tmp_path):
    (nic := FakeSysfs(tmp_path / "daemon/sys")).add("mlx5_0")
    return nic


@pytest.fixture
def pod(tmp_path, run, nic, stack):
    """Starts a sidecar on node-a, and a job that has one pod there and one on a node that it cannot see."""
    events = tmp_path / "events.jsonl"
    patient = {"FABRICWATCH_STALL__CRITICAL_AFTER": "600"}
    daemon = run("--logs", tmp_path / pod_log("*"), "--events", events, follow=False, env=patient)
    job = FakeJob(tmp_path / "elsewhere", hosts=["bert-worker-0", "bert-worker-1"])
    job.paths[0] = tmp_path / pod_log("bert-worker-0")
    job.paths[0].parent.mkdir(parents=True)
    stack.enter_context(job)
    job.write(0, job.nccl(0, "NET/IB : Using [0]mlx5_0:1/RoCE [RO]; OOB eth0:192.0.2.1<0>"))
    daemon.wait_until(lambda: (daemon.metric("job_stall_limit_seconds") or 600) < 600, "start-up to end")
    return daemon, job, events


def test_a_dead_link_under_a_pod_pages_and_names_the_node(pod, nic):
    daemon, job, events = pod
    job.stop()
    nic.set("mlx5_0", "state", "1: DOWN")
    (page,) = daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    assert (page["labels"]["cause"], page["labels"]["culprit"]) == ("link_fault", "mlx5_0 on node-a")
    assert daemon.firing("LinkDown")  # the port never carried traffic, and is in use because the pod chose it
    assert daemon.metric("job_info", host="node-a", pod="bert-worker-0", namespace="ml", workload="bert") == 1
    daemon.let_pass(1)
    daemon.stop()
    replay = command("diagnose", "--config", daemon.folder / "config.toml", events)
    assert b"mlx5_0 on node-a" in replay.stdout


def test_a_busy_nic_excuses_a_pods_silence(pod, nic, stack):
    daemon, job, _ = pod
    idle, began = threading.Event(), time.monotonic()

    def carry():
        while not idle.wait(0.02):
            nic.set("mlx5_0", "counters/port_rcv_packets", int((time.monotonic() - began) * 1e6))

    (traffic := threading.Thread(target=carry)).start()
    stack.callback(lambda: (idle.set(), traffic.join()))
    daemon.wait_until(lambda: daemon.metric("job_event_timestamp_seconds", event="traffic"), "traffic")
    job.stop()
    daemon.let_pass(3)
    assert not daemon.alerts("SilentStall")
    idle.set()
    daemon.wait_until(lambda: daemon.firing("SilentStall"), "a stall once the traffic has stopped")


def test_a_native_sidecar_sees_the_ranks_of_its_own_pod(run, train, processes):
    daemon = run()
    job = train(daemon, processes=processes, hosts=[OWN_NAME] * 2)
    user = pwd.getpwuid(os.getuid()).pw_name
    daemon.wait_until(lambda: daemon.metric("job_info", host="node-a", user=user), "the job's owner")
    job.hang(missing=1)
    processes[1].kill()
    (page,) = daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    assert (page["labels"]["cause"], page["labels"]["culprit"]) == ("rank_crashed", "rank 1 on node-a")


@pytest.mark.parametrize(
    ("source", "hosts", "placed"),
    [
        (pod_log("bert-0-x7k2p"), ["bert-0"], ["bert-0"]),
        (pod_log("bert-x7k2p"), ["chosen-name"], ["chosen-name"]),
        (pod_log("bert-launcher"), ["bert-worker-0"], []),
        (pod_log("bert-12"), ["bert-12", "bert-1"], ["bert-12"]),
        (pod_log("head-0"), ["head-0", "worker-1"], ["head-0"]),
        ("shared/train.log", ["bert-worker-0"], ["bert-worker-0"]),
        ("shared/train.log", ["bert-worker-0", "bert-worker-1"], []),
    ],
)
def test_only_a_pod_that_runs_here_is_placed_on_this_node(monkeypatch, source, hosts, placed):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes")
    job = Job(1, processes={f"{host}:7": Process(host, 7, f"/{source}") for host in hosts}, hosts=set(hosts))
    found = list(Placer(RunConfig(host="node-a.example.org")).changes([job], 1))
    assert {each.host: each.node for each in found if each.node} == dict.fromkeys(placed, "node-a")


@pytest.mark.parametrize(
    ("folder", "title", "workload"),
    [
        ("/slurm/uid_0/job_4711/step_0", "", "slurm-4711"),
        ("/system.slice/slurmstepd.scope/job_4711/step_0", "", "slurm-4711"),
        (
            "/system.slice/slurmstepd.scope/s8Q2M4TZ0K1C00/step_0/user/task_0",
            "slurmstepd: [4711.0]",
            "slurm-4711",
        ),
        ("/system.slice/slurmstepd.scope/s8Q2M4TZ0K1C00/step_0/user/task_0", "", "slurm-s8Q2M4TZ0K1C00"),
        ("/system.slice/slurmstepd.scope/system", "", None),
    ],
)
def test_a_slurm_job_is_known_by_its_processes_cgroup(tmp_path, folder, title, workload):
    for pid, name, parent in (30, "python", 20), (20, "torchrun", 10), (10, "slurmstepd", 1):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / f"{pid}/status").write_text(f"Name:\t{name}\nPPid:\t{parent}\nUid:\t0\t0\t0\t0\n")
    (tmp_path / "30/cgroup").write_text(f"0::{folder}\n")
    (tmp_path / "10/cmdline").write_text(f"{title}\0")
    owners = Owners(tmp_path)
    assert wait_for(lambda: owners.of(1, 30), "the owner") == ("root", workload)
