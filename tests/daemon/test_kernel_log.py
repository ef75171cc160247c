"""The kernel's log, with a FIFO or a file in place of /dev/kmsg."""

import os
import time

import pytest

from fabricwatch.config import Config
from fabricwatch.daemon.kernel import KernelWorker
from fabricwatch.daemon.pod_pids import PodPids
from fabricwatch.daemon.problems import Problems
from fabricwatch.daemon.workers import Shared
from fabricwatch.engine import Engine
from fabricwatch.events import Placement
from fabricwatch.sources.node import kernel_log
from fabricwatch.sources.node.kernel_log import KernelLog
from support.logs import T, job, read, tables, verdict

XID = "NVRM: Xid (PCI:0000:19:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
KILLED = "Memory cgroup out of memory: Killed process {} (python3) total-vm:912kB, anon-rss:640kB"
UID = "0b6f3c1e-52aa-4d0e-9c77-3f1a2b4c5d6e"


def record(text, priority=3, age=0):
    return f"{priority},812,{int((time.monotonic() - age) * 1e6)},-;{text}\n SUBSYSTEM=pci\n"


def append(path, *lines):
    with path.open("a") as file:
        file.write("".join(lines))


@pytest.fixture
def kmsg(tmp_path):
    os.mkfifo(path := tmp_path / "kmsg")
    return path


def test_an_xid_sharpens_the_page_of_a_hang_and_sends_no_second_one(run, train, kmsg, receiver):
    daemon = run("--kernel-log", kmsg, "--alertmanager", receiver.url)
    job = train(daemon)
    job.hang(missing=0)
    first = daemon.wait_until(lambda: receiver.alerts("TrainingIncident"), "a page")[0]
    assert first["labels"].items() >= {"cause": "rank_missing", "host": "node-a"}.items()
    append(kmsg, record(XID))
    daemon.wait_until(lambda: daemon.metric("incident", reason="gpu_failed"), "a sharper verdict")
    daemon.let_pass(0.5)
    assert len(daemon.alerts("TrainingIncident")) == 1
    assert "kernel" not in daemon.blind_spots()
    daemon.stop()  # which sends once more
    sent = receiver.alerts("TrainingIncident")
    assert all((each["labels"], each["startsAt"]) == (first["labels"], first["startsAt"]) for each in sent)
    notes = sent[-1]["annotations"]
    assert (notes["reason"], notes["action"], notes["pid"]) == ("gpu_failed", "drain", str(job.pids[0]))
    assert notes["next_step"].startswith("Drain the host")


def test_only_the_kill_of_a_jobs_own_rank_is_its_incident(run, train, kmsg):
    daemon = run("--kernel-log", kmsg)
    job = train(daemon)
    job.stop()
    append(kmsg, record(KILLED.format(77)), record(KILLED.format(job.pids[1])))
    (page,) = daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    assert (page["labels"]["reason"], page["labels"]["culprit"]) == ("host_out_of_memory", "rank 1 on node-a")
    assert len(daemon.status()["jobs"]) == 1


def test_a_kernel_log_that_is_not_given_or_cannot_be_read_is_a_blind_spot(run, tmp_path):
    daemon = run()
    assert "the kernel's log is not read" in daemon.blind_spots()
    daemon.stop()
    daemon.flags += ["--kernel-log", path := tmp_path / "kern.log"]
    daemon.start().wait_until(lambda: daemon.metric("source_up", source="kernel") == 0, "a first try")
    assert f"cannot read the kernel log {path}, so Xids and OOM kills go unseen" in daemon.blind_spots()
    append(path, record(XID))
    daemon.wait_until(lambda: daemon.metric("kernel_fault_timestamp_seconds", xid="79"), "the Xid")


def test_a_file_is_followed_from_its_end_through_rotations_and_other_programs_are_ignored(tmp_path):
    line = f"Mar  2 14:07:11 gpu-a01 kernel: [81.5] {XID}\n"
    append(path := tmp_path / "syslog", line)
    log = KernelLog(path, "n1", tables(), pytest.fail)
    assert log.poll(T) == []
    append(path, f"Mar  2 14:07:12 gpu-a01 ada[5]: kernel: {XID}\n", record(XID, priority=14), line[:50])
    assert log.poll(T) == []
    append(path, line[50:])
    path.rename(tmp_path / "syslog.1")
    append(path, f"2026-03-02T14:07:13+0000 gpu-a01 kernel: {XID}\n" * 2)
    assert [len(log.poll(T)) for _ in range(2)] == [1, 2]
    path.write_text(line)
    (fault,) = log.poll(T) + log.poll(T)
    assert (fault.host, fault.time, fault.details["xid"]) == ("n1", T, "79")


def test_records_from_before_the_start_keep_their_age(kmsg, monkeypatch):
    monkeypatch.setattr(kernel_log, "OLDEST", 15)
    with open(kmsg, "rb+", buffering=0) as ring:
        ring.write((record(XID, age=20) + record(XID, age=10)).encode())
        (fault,) = KernelLog(kmsg, "n1", tables(), pytest.fail).poll(T)
    assert fault.time == pytest.approx(T - 10, abs=4)


@pytest.mark.parametrize(
    ("is_in_view", "expected"), [(True, [("rank_crashed", "critical", [1], ["n1"])]), (False, [])]
)
def test_a_pods_rank_is_known_by_the_pid_that_it_has_on_the_host(tmp_path, is_in_view, expected):
    source, engine, pods = (
        f"/var/log/pods/ml_gpu-a00_{UID}/main/0.log",
        Engine(Config(), tables()),
        PodPids(tmp_path),
    )
    events = read(job(late=None))
    for event in events:
        event.source = source
    engine.feed([*events, Placement(T, "gpu-a00", source, 0, "n1")])
    (tmp_path / "4120").mkdir()
    (tmp_path / "4120/cgroup").write_text(f"0::/kubepods/pod{UID}/ab\n")
    (tmp_path / "4120/status").write_text("NSpid:\t4120\t4121\n")
    if is_in_view:
        pods.find(UID, 4121)
    worker = KernelWorker(path := tmp_path / "kern.log", "n1", tables(), Shared(None, None, Problems(), pods))
    path.touch()
    worker.poll()
    # On the host, rank 1 has the pid that rank 0 has in the pod.
    append(
        path,
        f"oom-kill:task_memcg=/kubepods/pod{UID}/ab,task=python3,pid=4120,uid=0\n",
        KILLED.format(4120),
        "\n",
    )
    (killed,) = worker.poll()
    killed.time = T + 15
    engine.feed(worker.events([killed], T + 15))
    engine.tick(T + 15)
    engine.finish(T + 16)
    assert verdict(engine.report()) == expected
