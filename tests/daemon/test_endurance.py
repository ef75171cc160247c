"""The daemon through a full disk and idle connections."""

import json
import resource
import socket

from fabricwatch.serving.server import MAX_CONNECTIONS


def test_events_wait_out_a_full_disk(tmp_path, run, train):
    # Longer than the daemon's own log, which the limit applies to as well.
    (events := tmp_path / "events.jsonl").write_text("\n" * 100_000)
    daemon = run("--events", events)
    job, pid = train(daemon), daemon.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (events.stat().st_size + 1000, limits[1]))
    daemon.wait_until(lambda: f"cannot write {events}" in daemon.blind_spots(), "a failed write")
    daemon.let_pass(0.5)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    job.stop()
    daemon.wait_until(lambda: f'"step":{job.steps},' in events.read_text(), "the last step")
    assert daemon.metric("problems_total", reason="events_dropped") == 0
    daemon.stop()
    written = [json.loads(line) for line in events.read_text().split("\n") if line]
    assert [event["step"] for event in written if event["kind"] == "step"] == list(range(1, job.steps + 1))


def test_idle_connections_keep_nobody_out(run, stack):
    daemon = run()
    address = "127.0.0.1", int(daemon.url.rpartition(":")[2])
    for number in range(3 * MAX_CONNECTIONS):
        stack.enter_context(socket.create_connection(address)).sendall(b"GET /met" * (number % 2))
    assert [daemon.get(path)[0] for path in ("/healthz", "/metrics")] == [200, 200]
