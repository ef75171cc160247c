"""What the host's pids give a DaemonSet: a pod's log names the pod and a pid of its own namespace."""

import shutil

import pytest

from fabricwatch.config import StallConfig
from fabricwatch.daemon import liveness, pod_pids
from fabricwatch.state.job import Job
from fabricwatch.state.processes import Process

UID = "0b6f3c1e-52aa-4d0e-9c77-3f1a2b4c5d6e"
SYSTEMD = f"0::/../../kubepods-burstable-pod{UID.replace('-', '_')}.slice/cri-containerd-ab.scope"
NOW = 1_800_000_000.0


class Host:
    def __init__(self, proc):
        (proc / "uptime").write_text("1000 0\n")
        self.proc, self.pods = proc, pod_pids.PodPids(proc)
        self.rank = Process("train-0", 7, f"/var/log/pods/ml_train-0_{UID}/main/0.log")
        self.job = Job(1, processes={"train-0:7": self.rank}, sources={self.rank.source: None})
        self.job.first_seen = self.job.last_seen = NOW

    def start(self, pid, inside=7, cgroup=SYSTEMD):
        (folder := self.proc / str(pid)).mkdir()
        (folder / "cgroup").write_text(f"{cgroup}\n")
        (folder / "status").write_text(f"Name:\tpython\nNSpid:\t{pid}\t{inside}\nNSpgid:\t1\n")
        (folder / "stat").write_text(f"{pid} (python) S" + " 0" * 30)

    def look(self):
        found = list(
            liveness.Processes(StallConfig(), self.pods, self.proc).changes([self.job], {"node-a"}, NOW)
        )
        self.rank.liveness = found[-1] if found else self.rank.liveness
        return [(event.host, event.pid, event.alive) for event in found]


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(pod_pids, "RESCAN_AFTER", 0)
    return Host(tmp_path)


@pytest.mark.parametrize("cgroup", [SYSTEMD, f"4:memory:/kubepods/besteffort/pod{UID}/ab"])
def test_a_pods_rank_is_followed_until_it_is_gone(host, cgroup):
    assert host.look() == []
    host.start(5001, cgroup=cgroup)
    assert host.look() == [("train-0", 7, True)]
    host.pods = pod_pids.PodPids(host.proc)  # the daemon restarts
    assert host.look() == []
    shutil.rmtree(host.proc / "5001")
    assert host.look() == [("train-0", 7, False)]


def test_the_same_pid_on_the_host_or_in_another_pod_proves_nothing(host):
    host.rank.host = "node-a"  # as with the host's network
    host.start(7, cgroup="0::/system.slice/cron.service")
    host.start(5001, cgroup=SYSTEMD.replace("0b6f", "ffff"))
    assert host.look() == []


def test_a_pid_that_two_containers_of_the_pod_use_proves_nothing(host):
    host.start(5001)
    host.start(5002)
    assert host.look() == []
