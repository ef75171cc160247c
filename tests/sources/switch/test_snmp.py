import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pyasn1.codec.ber import decoder, encoder
from pysnmp.proto.api import v2c

from fabricwatch.checking import checked
from fabricwatch.config import Switch
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Counter, Link, Neighbour
from fabricwatch.parsing.switch.tools import SwitchTools
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.switch import snmp
from support.services import DEADLINE, program, wait_for

TABLES = Tables()
SECRET = "s3cret-words"
V2C = {"community": {"env": "SNMP_SECRET"}}
V3 = {"password": {"env": "SNMP_SECRET"}, "privacy_password": {"env": "SNMP_SECRET"}}
USERS = {
    "sha": ("SHA", "aes"),
    "md5": ("MD5", "aes256"),
    "sha256": ("SHA-256", "aes"),
    "sha512": ("SHA-512", "aes256"),
}
IF_NAME = (1, 3, 6, 1, 2, 1, 31, 1, 1, 1, 1)


class Snmpd:
    """Debian's agent: the host's own interfaces, and a made-up switch port."""

    def __init__(self, folder):
        self._folder, self._process = folder, None
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.environment = {
            **os.environ,
            "MIBS": "",
            "SNMP_PERSISTENT_DIR": str(folder / "state"),
            "SNMPCONFPATH": str(folder / "none"),
        }

    def start(self, pauses=7):
        lines = [
            f"rocommunity {SECRET} 127.0.0.1",
            "sysName leaf1",
            f"override .1.3.6.1.4.1.30065.3.11.1.1.1.3.1.3 counter {pauses}",
            "override .1.0.8802.1.1.2.1.4.1.1.9.0.1.1 octet_str gpu-07",
        ]
        for user, (auth, privacy) in USERS.items():
            cipher = "AES" if privacy == "aes" else "AES-256"
            lines += [f"createUser {user} {auth} {SECRET} {cipher} {SECRET}", f"rouser {user} priv"]
        lines += [f"createUser signed SHA-256 {SECRET}", "rouser signed auth"]
        (config := self._folder / "snmpd.conf").write_text("\n".join(lines) + "\n")
        (log := self._folder / "log").write_text("")
        command = [
            program("snmpd"),
            "-f",
            "-C",
            "-c",
            config,
            "-I",
            "-smux",
            "-Lf",
            log,
            f"udp:{self.address}",
        ]
        self._process = subprocess.Popen(command, env=self.environment)
        wait_for(lambda: "NET-SNMP version" in log.read_text(), "snmpd")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()


@pytest.fixture
def snmpd(tmp_path):
    agent = Snmpd(tmp_path)
    try:
        agent.start()
        yield agent
    finally:
        agent.stop()


@pytest.fixture
def problems():
    return []


@pytest.fixture
def connect(problems, monkeypatch):
    monkeypatch.setenv("SNMP_SECRET", SECRET)
    channels = []

    def start(address, **settings):
        settings = {"deadline": DEADLINE} | settings
        channels.append(
            snmp.SnmpChannel(
                checked(Switch, dict(channel="snmp", address=address, **settings)), TABLES, problems.append
            )
        )
        return channels[-1]

    yield start
    for channel in channels:
        channel.close()


@pytest.fixture
def agent():
    """A scripted agent. ``answer(oid, repetitions)`` gives values, an error status, or None for silence."""
    server, threads = socket.socket(type=socket.SOCK_DGRAM), []
    server.bind(("127.0.0.1", 0))

    def serve(answer, noise, sender):
        while (received := server.recvfrom(65535))[0]:
            message = decoder.decode(received[0], asn1Spec=v2c.Message())[0]
            asked, response = v2c.apiMessage.get_pdu(message), v2c.apiMessage.get_response(message)
            result = answer(tuple(v2c.apiPDU.get_varbinds(asked)[0][0]), int(asked["max-repetitions"]))
            if noise:
                server.sendto(noise.pop(), received[1])
            if result is not None:
                fill = v2c.apiPDU.set_error_status if isinstance(result, int) else v2c.apiPDU.set_varbinds
                fill(v2c.apiMessage.get_pdu(response), result)
                sender.sendto(encoder.encode(response), received[1])

    def start(answer, noise=(), sender=server):
        threads.append(threading.Thread(target=serve, args=(answer, list(noise), sender)))
        threads[-1].start()
        return f"127.0.0.1:{server.getsockname()[1]}"

    yield start
    server.sendto(b"", server.getsockname())
    for thread in threads:
        thread.join()
    server.close()


@pytest.fixture
def relay(snmpd):
    """Stands between a channel and snmpd, and passes each response through ``change``."""
    host, port = snmpd.address.split(":")
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        state = SimpleNamespace(address=f"127.0.0.1:{server.getsockname()[1]}", change=bytes)

        def serve():
            agent, channel = (host, int(port)), None
            while (received := server.recvfrom(65535))[0]:
                datagram, sender = received
                if sender == agent:
                    server.sendto(state.change(datagram), channel)
                else:
                    channel = sender
                    server.sendto(datagram, agent)

        (thread := threading.Thread(target=serve)).start()
        yield state
        server.sendto(b"", server.getsockname())
        thread.join()


def small_switch(after, repetitions):
    values = [((*IF_NAME, n), v2c.OctetString(f"swp{n}")) for n in range(1, 21)]
    values += [((*IF_NAME[:-1], 6, n), v2c.Counter64(2**40 + n)) for n in range(1, 21)]
    return [value for value in values if value[0] > after][:repetitions] or [(after, v2c.EndOfMibView())]


def pauses(events):
    return [(e.port, e.direction, e.value) for e in events if isinstance(e, Counter) and e.priority == "3"]


@pytest.mark.real_service
def test_v2c_reads_counters_links_and_neighbours(snmpd, connect, problems):
    channel = connect(snmpd.address, name="leaf4", **V2C)
    events = channel.poll(100)
    assert {(event.switch, event.time) for event in events} == {("leaf4", 100)}
    assert pauses(events) == [("lo", "tx", 7)]
    wraps = {e.name: e.wraps_at for e in events if isinstance(e, Counter) and e.port == "lo"}
    assert (wraps["rx_bytes"], wraps["rx_discards"]) == (None, 2**32)
    assert [e.up for e in events if isinstance(e, Link) and e.port == "lo"] == [True]
    assert [(e.port, e.remote_host) for e in events if isinstance(e, Neighbour)] == [("lo", "gpu-07")]
    assert (len(channel.poll(110)), len(channel.poll(100 + snmp.SURVEY_EVERY))) == (
        len(events) - 1,
        len(events),
    )
    assert problems == []


@pytest.mark.real_service
def test_v3_works_with_each_protocol_and_names_a_refusal(snmpd, connect, monkeypatch):
    for user, (_, privacy) in USERS.items():
        channel = connect(snmpd.address, username=user, auth_protocol=user, privacy_protocol=privacy, **V3)
        assert pauses(channel.poll(1)) == [("lo", "tx", 7)]
    with pytest.raises(FabricwatchError, match="does not know the username"):
        connect(snmpd.address, username="nobody", **V3).poll(1)
    monkeypatch.setenv("SNMP_SECRET", "wrong-words")
    with pytest.raises(FabricwatchError, match="refused the password") as refusal:
        connect(snmpd.address, username="sha", **V3).poll(1)
    assert "words" not in str(refusal.value)


@pytest.mark.real_service
def test_v3_believes_no_response_that_was_changed_on_the_way(relay, connect):
    channel = connect(relay.address, username="signed", auth_protocol="sha256", password=V3["password"])
    assert pauses(channel.poll(1)) == [("lo", "tx", 7)]
    changed = []

    def rename(datagram):
        changed.append(b"leaf1" in datagram)
        return datagram.replace(b"leaf1", b"leaf9")

    def refused():
        with pytest.raises(FabricwatchError, match=r"no answer|did not finish"):
            channel.poll(2)
        return any(changed)

    relay.change, channel._deadline = rename, 3
    wait_for(refused, "a walk that gets as far as the name")


@pytest.mark.real_service
@pytest.mark.parametrize("credentials", [V2C, {"username": "sha", **V3}])
def test_a_dead_agent_is_an_error_until_it_returns(snmpd, connect, credentials):
    channel = connect(snmpd.address, **credentials)
    assert pauses(channel.poll(1)) == [("lo", "tx", 7)]
    snmpd.stop()
    channel._deadline, usual = 0.2, channel._deadline
    with pytest.raises(FabricwatchError, match="no answer"):
        channel.poll(2)
    channel._deadline = usual
    snmpd.start(pauses=9)
    assert pauses(channel.poll(3)) == [("lo", "tx", 9)]


@pytest.mark.real_service
@pytest.mark.parametrize("style", [["-On"], []])
def test_the_output_of_the_real_snmpwalk_is_read(snmpd, style):
    tools = SwitchTools(TABLES, "walk.txt")
    for subtree in (".1.3.6.1.2.1.1", ".1.3.6.1.2.1.31", ".1.3.6.1.4.1.30065"):
        command = [program("snmpbulkwalk"), "-v2c", "-c", SECRET, *style, snmpd.address, subtree]
        for line in subprocess.check_output(command, env=snmpd.environment, text=True).splitlines():
            tools.line(line, 1)
    events = tools.close()
    assert (events[0].switch, pauses(events)) == ("leaf1", [("lo", "tx", 7)])


def test_malformed_datagrams_are_counted_and_the_walk_goes_on(agent, connect, problems):
    noise = [b"\xff\xfe junk", b"\x30\x08\x02\x01\x01\x04\x01a\xa2\x00"]
    events = connect(agent(small_switch, noise), **V2C).poll(1)
    assert [event.value for event in events] == [2**40 + n for n in range(1, 21)]
    assert problems == ["bad_message"] * 2


def test_a_lost_datagram_is_asked_for_again(agent, connect):
    lost = [None]
    address = agent(lambda *asked: lost.pop() if lost else small_switch(*asked))
    channel = connect(address, deadline=6, **V2C)
    channel._loop.run_until_complete(channel._connect())
    channel._deadline = DEADLINE
    assert len(channel.poll(1)) == 20


def test_long_responses_from_another_socket_are_read(agent, connect):
    def wordy(after, repetitions):
        values = small_switch(after, repetitions)
        return [(oid, v + "x" * 240 if isinstance(v, v2c.OctetString) and v else v) for oid, v in values]

    with socket.socket(type=socket.SOCK_DGRAM) as other:
        other.bind(("127.0.0.1", 0))
        assert len(connect(agent(wordy, sender=other), **V2C).poll(1)) == 20


def test_an_agent_with_small_messages_is_asked_for_less(agent, connect):
    address = agent(lambda after, repetitions: 1 if repetitions > 8 else small_switch(after, repetitions))
    assert len(connect(address, **V2C).poll(1)) == 20


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda after, _: [((*after[:8], 0), v2c.Integer(1))], "do not increase"),
        (lambda after, _: [(after, v2c.EndOfMibView())], "no interfaces"),
        (lambda after, _: 5, "genErr"),
    ],
)
def test_a_broken_agent_is_named(agent, connect, answer, cause):
    with pytest.raises(FabricwatchError, match=cause):
        connect(agent(answer), **V2C).poll(1)


def test_an_endless_table_ends_at_the_deadline(agent, connect):
    address = agent(lambda after, _: [((*after[:8], sum(after[8:]) + 1), v2c.Integer(1))])
    with pytest.raises(FabricwatchError, match=r"deadline of 0.5 s|no answer"):
        connect(address, deadline=0.5, **V2C).poll(1)


def test_close_ends_a_poll_in_another_thread(agent, connect):
    asked = threading.Event()
    channel = connect(agent(lambda *_: asked.set()), deadline=600, **V2C)
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(channel.poll, 1)
        assert asked.wait(DEADLINE)
        channel.close()
        assert "closed" in str(poll.exception())


@pytest.mark.parametrize(
    ("address", "settings", "cause"),
    [
        ("127.0.0.1", V2C, "HOST:PORT"),
        ("127.0.0.1:9", {}, "either community"),
        ("127.0.0.1:9", {"community": {"env": "SNMP_UNSET"}}, "not set"),
        ("127.0.0.1:9", {"username": "u", "privacy_password": V3["password"]}, "needs a password"),
        ("127.0.0.1:9", {"username": "u", "password": {"file": os.devnull}}, "at least 8"),
    ],
)
def test_wrong_settings_are_refused_at_once(connect, address, settings, cause):
    with pytest.raises(FabricwatchError, match=cause):
        connect(address, **settings)


def test_a_missing_extra_names_its_install_command(connect, monkeypatch):
    monkeypatch.setitem(sys.modules, "pysnmp.hlapi.v3arch.asyncio", None)
    with pytest.raises(FabricwatchError, match=r"fabricwatch\[snmp\]"):
        connect("127.0.0.1:9", username="u", **V3)
