"""Whatever goes wrong around the plugin, the job goes on."""

import os
import resource
import shutil
import subprocess

import pytest

from fabricwatch.parsing.job import probe_file as layout
from tests.probe import playing as p
from tests.probe.model import START, Model


def one_call(time=START):
    script = p.Script()
    comm = script.add(0, time, p.INIT, 1, 1, 2, 0)
    script.add(0, time, p.INIT, 2, 1, 2, 0)
    script.kernel(time, time + 1, comm, script.call(time, comm))
    script.add(0, time + 1, p.FINALIZE, context=comm)
    return script


def played(build, folder, script, **options):
    with p.Player(build, folder, script, **options) as player:
        player.play()
    assert player.process.returncode == 0
    return player


def sample_in(folder):
    (path,) = folder.iterdir()
    return layout.parse_probe_file(path.read_bytes(), path.name)[-1]


def test_no_callback_of_a_running_job_calls_the_system(build, tmp_path):
    script, real_clock = Model(steps=3).ranks[0], "1 0"
    # They go to one thread, which the kernel kills at its first system call, and read the real clock.
    calls = [(time, f"{real_clock} {line.split(' ', 2)[2]}") for time, line in script.lines if time > START]
    script.lines = [line for line in script.lines if line[0] == START]
    with p.Player(build, tmp_path, script) as player:
        player.play()
        script.add(1, 0, p.FORBID_SYSTEM_CALLS)
        script.lines += calls
        player.play()
    assert sample_in(tmp_path).line == 9


def test_it_needs_only_libc_and_neither_allocates_nor_starts_a_thread(build):
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", build.library], text=True)
    names = dict(line.split()[-1].partition("@")[::2] for line in imports.splitlines() if " U " in line)
    assert all(version.startswith("GLIBC_") for version in names.values())
    assert "mmap" in names
    assert not names.keys() & {"malloc", "calloc", "realloc", "free", "pthread_create", "abort", "exit"}


def small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


@pytest.mark.parametrize(
    ("folder", "limit", "why"),
    [
        ("{}/missing", None, "No such file or directory"),
        ("", None, "it is not set"),
        ("/proc/self", None, "it is not on tmpfs, ext4, XFS or overlayfs"),
        ("{}", small_files, "ulimit -f is too low"),
    ],
)
def test_a_folder_that_will_not_do_turns_it_off_with_one_line(build, tmp_path, folder, limit, why):
    folder = folder.format(tmp_path)
    player = played(build, folder, one_call(), preexec_fn=limit)
    assert player.errors == f"fabricwatch probe is off: FABRICWATCH_PROBE_DIR={folder}: {why}\n"
    assert player.mask == 0
    assert not list(tmp_path.iterdir())


def on_tmpfs(build, folder, options):
    """The player with a small file system of its own at that folder."""
    own = [shutil.which("unshare") or "unshare", "--map-root-user", "--mount", "/bin/sh", "-ec"]
    own.append(f'{shutil.which("mount")} -t tmpfs -o {options} none "{folder}"; exec "$0" "$@"')
    if not os.path.exists(own[0]) or subprocess.run([*own, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    return [*own, *build]


@pytest.mark.parametrize(
    ("options", "why"), [("size=64k", "No space left on device"), ("ro", "Read-only file system")]
)
def test_a_full_or_read_only_folder_turns_it_off(build, tmp_path, options, why):
    player = played(on_tmpfs(build, tmp_path, options), tmp_path, one_call())
    assert (player.mask, player.errors.count("\n")) == (0, 1)
    assert player.errors.endswith(f"{why}\n")


def test_a_disk_that_fills_later_does_not_fault_it(build, tmp_path):
    script = p.Script()
    comm = script.add(0, START, p.INIT, 1, 1, 2, 0)
    with p.Player(on_tmpfs(build, tmp_path, "size=2m"), tmp_path, script) as player:
        player.play()
        with (
            pytest.raises(OSError, match="No space"),
            open(f"/proc/{player.process.pid}/root{tmp_path}/x", "wb") as file,
        ):
            file.write(bytes(2 << 20))
        for _ in range(layout.RECORDS):
            script.kernel(START, START, comm, script.call(START, comm), thread=0)
        player.play()
    assert (player.process.returncode, player.errors) == (0, "")


def test_communicators_and_peers_past_the_limits_are_counted_and_skipped(build, tmp_path):
    script = p.Script()
    comms = [
        script.add(0, START, p.INIT, number, 1, 8192, 0) for number in range(1, layout.COMMUNICATORS + 3)
    ]
    script.call(START, comms[-1])
    call = script.call(START, comms[0])
    for peer in range(5000):
        script.add(0, START, p.TRANSFER, 1, peer, 1, context=comms[0], op="Send")
        script.add(0, START, p.WORK, 0, peer, 1, context=comms[0], parent=call)
    assert played(build, tmp_path, script).mask == 95
    sample = sample_in(tmp_path)
    (counted,) = [len(comm.sends) for comm in sample.communicators if comm.sends]
    assert (sample.skipped["communicators"], sample.skipped["calls"]) == (2, 1 + 5000 - counted)
    assert sample.skipped["network_work"] >= 5000 - layout.LINKS
    assert counted > 3000
    assert not sample.is_whole


def test_a_job_can_open_and_close_communicators_without_end(build, tmp_path):
    script = p.Script()
    for number in range(1, 2 * layout.LINES):
        comm = script.add(0, time := START + number, p.INIT, number, 1, 2, 0)
        script.kernel(time, time, comm, script.call(time, comm), thread=0)
        script.add(0, time, p.FINALIZE, context=comm)
    played(build, tmp_path, script)
    sample = sample_in(tmp_path)
    assert sample.is_whole
    assert [(c.comm_id, c.collectives.queued) for c in sample.communicators] == [(hex(number), 1)]


def test_a_cpu_far_ahead_of_its_gpu_costs_timings_and_no_counts(build, tmp_path):
    script = p.Script()
    comm = script.add(0, START, p.INIT, 1, 1, 2, 0)
    calls = [script.call(START, comm, seq=seq) for seq in range(layout.CALLS + 100)]
    for call in calls[:150]:
        script.kernel(START, START, comm, call, thread=0)
    script.kernel(START, None, comm, calls[150], thread=0)
    played(build, tmp_path, script)
    sample = sample_in(tmp_path)
    counts = sample.communicators[0].collectives
    assert (counts.queued, counts.started, counts.finished) == (len(calls), 151, 150)
    assert (sample.skipped, sample.line) == ({"timings": 100}, 50)


def test_a_new_job_removes_only_the_old_originals_of_dead_processes(build, tmp_path):
    def new_file(time):
        before = set(tmp_path.iterdir())
        played(build, tmp_path, one_call(time))
        return (set(tmp_path.iterdir()) - before).pop()

    with p.Player(build, tmp_path, one_call()) as living:
        living.play()
        (alive,) = tmp_path.iterdir()
        old, recent = new_file(START), new_file(START + 1800)
        copy = shutil.copy(old, tmp_path / "fabricwatch-copy.probe")
        os.mkfifo(pipe := tmp_path / "fabricwatch-pipe.probe")
        latest = new_file(START + 3700)
    assert set(tmp_path.iterdir()) == {alive, recent, copy, pipe, latest}
