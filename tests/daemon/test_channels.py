"""How the daemon drives switch channels. Each protocol is tested with its own source."""

import json
import queue
import socket
import threading

from fabricwatch.checking import checked
from fabricwatch.config import RunConfig
from fabricwatch.daemon import workers
from fabricwatch.daemon.channels import counter_workers
from fabricwatch.daemon.pod_pids import PodPids
from fabricwatch.daemon.problems import Problems
from fabricwatch.daemon.workers import LONGEST_BACK_OFF, Poller, Shared
from fabricwatch.parsing.tables import Tables
from support.fake_gnmi import FakeSwitch, response
from support.planted import limits
from tests.daemon import faults

CONFIG = """
run.nvml = true
run.otlp.listen = "127.0.0.1:0"
run.switches = [
  { channel = "snmp", name = "mute", address = "127.0.0.1:1", deadline = 0.1, community.env = "PYTEST_VERSION" },
  { channel = "sonic", name = "down", address = "127.0.0.1:2" },
  { channel = "gnmi", name = "leaf", address = "127.0.0.1:3" },
]
"""


def test_each_channel_has_its_own_health_and_a_dead_one_delays_nothing(run):
    daemon = run(config=CONFIG, planted=[faults.fake_devices, limits(workers, STUCK_AFTER=0.5)])
    daemon.wait_until(lambda: len(daemon.firing("SwitchBufferHigh")) == 100, "the live switch's alerts")
    daemon.wait_until(lambda: "mute: no answer" in daemon.blind_spots(), "the mute switch")
    expected = {
        ("logs", None): 1, ("snmp", "mute"): 0, ("sonic", "down"): 0, ("gnmi", "leaf"): 1, ("nvml", None): 1,
        ("otlp", "127.0.0.1:0"): 1, ("otlp_sender", "talks"): 1, ("otlp_sender", "gone"): 0,
    }  # fmt: skip

    def health():
        return {(s.labels["source"], s.labels.get("target")): s.value for s in daemon.samples('source="')}

    daemon.wait_until(lambda: health() == expected, "each source's health")
    assert "sonic down: refused" in daemon.blind_spots()
    assert "leaf does not give /lldp" in daemon.blind_spots()
    assert "gone has gone silent" in daemon.blind_spots()
    assert daemon.get("/healthz")[0] == 200
    assert daemon.stop() == 0
    assert "and 80 more" in daemon.log()
    # Only the queues with an alert are worth saving.
    assert len(json.loads((daemon.state / "state.json").read_text())["state"]["ports"]["ports"]) == 100


def test_the_real_channels_report_a_silent_switch_and_let_the_daemon_exit(run, stack):
    tcp, udp = (
        stack.enter_context(socket.socket(type=kind)) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
    )
    for each in (tcp, udp):
        each.bind(("127.0.0.1", 0))
    tcp.listen()
    stream, datagram = (
        f'address = "127.0.0.1:{each.getsockname()[1]}", deadline = 0.5' for each in (tcp, udp)
    )
    config = f"""
run.otlp.listen = "127.0.0.1:0"
run.switches = [
  {{ channel = "gnmi", name = "a", {stream}, plaintext = true }},
  {{ channel = "sonic", name = "b", {stream} }},
  {{ channel = "snmp", name = "c", {datagram}, community.env = "PYTEST_VERSION" }},
]
"""
    daemon = run(config=config)
    for name in "abc":
        daemon.wait_until(lambda name=name: daemon.metric("source_up", target=name) == 0, f"switch {name}")
    assert daemon.get("/healthz")[0] == 200
    assert daemon.stop() == 0


def test_a_path_that_a_switch_refuses_is_a_blind_spot_and_a_bad_message_is_counted(run, stack):
    marks = response(
        "qos/interfaces/interface[interface-id=Et1]/output/queues/queue[name=3]/state", {"ecn-marked-pkts": 1}
    )
    switch = FakeSwitch(lambda path: None if path.startswith("lldp") else [b"\xff", marks])
    stack.callback(switch.stop)
    address = f'address = "127.0.0.1:{switch.port}", plaintext = true'
    daemon = run(config=f'run.switches = [{{ channel = "gnmi", name = "leaf", {address} }}]')
    daemon.wait_until(lambda: "switch leaf does not give /lldp" in daemon.blind_spots(), "the refused path")
    daemon.wait_until(lambda: daemon.metric("events_total", kind="counter"), "the other paths")
    assert daemon.metric("source_up", target="leaf") == 1
    assert daemon.metric("problems_total", reason="bad_message") > 0


def test_switches_start_spread_over_their_interval(tmp_path):
    shared = Shared(queue.SimpleQueue(), threading.Event(), Problems(), PodPids())
    switches = [{"channel": "sonic", "address": f"127.0.0.1:{port}", "interval": 1} for port in range(1, 5)]
    run = checked(RunConfig, {"switches": switches, "sysfs_root": tmp_path})
    _, *pollers = counter_workers(run, "node", Tables(), shared)
    assert [poller.delay for poller in pollers] == [0, 0.25, 0.5, 0.75]
    polled = []
    late = Poller("snmp", "leaf", polled.append, 10, shared)
    late.delay = 600
    late.start()
    late.join(0.2)
    shared.stop.set()
    late.join()
    assert polled == []


def test_a_failing_switch_is_asked_less_and_less_often_and_not_in_step_with_others():
    shared = Shared(queue.SimpleQueue(), threading.Event(), Problems(), PodPids())
    poller = Poller("snmp", "leaf", lambda now: [], 10, shared, back_off=True)
    assert poller.pause(1) == 9
    for poller.failures, least, most in ((1, 10, 20), (3, 40, 80), (10_000, 60, LONGEST_BACK_OFF)):
        pauses = {poller.pause(1) for _ in range(20)}
        assert len(pauses) > 1
        assert least <= min(pauses) <= max(pauses) <= most
