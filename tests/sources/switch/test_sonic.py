import contextlib
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import redis

from fabricwatch.checking import checked
from fabricwatch.config import Switch
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.switch import sonic
from support.services import free_port, program, wait_for
from tests.parsing.switch.switch_text import brief
from tests.sources.switch.polling import until_error, until_seen

pytestmark = pytest.mark.real_service

DATABASES = {
    0: {
        "PORT_TABLE:Ethernet0": {"oper_status": "up"},
        "LLDP_ENTRY_TABLE:Ethernet0": {"lldp_rem_sys_name": "gpu-1.dc", "lldp_rem_port_id": "ens1"},
    },
    2: {
        "COUNTERS_PORT_NAME_MAP": {"Ethernet0": "oid:1"},
        "COUNTERS_QUEUE_NAME_MAP": {f"Ethernet0:{n}": f"oid:q{n}" for n in range(300)},
        "COUNTERS_BUFFER_POOL_NAME_MAP": {"lossless": "oid:3"},
        "COUNTERS:oid:1": {"SAI_PORT_STAT_PFC_3_TX_PKTS": 5},
        "COUNTERS:oid:q3": {"SAI_QUEUE_STAT_PACKETS": 100, "PFC_WD_STATUS": "stormed"},
        "COUNTERS:oid:3": {"SAI_BUFFER_POOL_STAT_WATERMARK_BYTES": 7},
    },
    4: {"BUFFER_POOL|lossless": {"size": 99}},
}
UP = "leaf Ethernet0 up=True"
EVERYTHING = {
    UP,
    "leaf Ethernet0 gpu-1 ens1",
    "leaf Ethernet0 pause_frames tx 3 5",
    "leaf Ethernet0 3 tx_packets 100",
    "leaf Ethernet0 3 stormed=True",
    "leaf lossless pool_peak_bytes 7 capacity=99",
}


class Database:
    def __init__(self, folder):
        self.folder, self.port, self.socket = folder, free_port(), str(folder / "s")
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--unixsocket", self.socket, "--save", ""]
        self.process = subprocess.Popen(
            [program("redis-server"), *options], cwd=self.folder, stdout=subprocess.DEVNULL
        )
        wait_for(lambda: socket.create_connection(("127.0.0.1", self.port)).close() or True, "redis")
        for number, hashes in DATABASES.items():
            for key, fields in hashes.items():
                self.run(number, "HSET", key, *(part for pair in fields.items() for part in pair))

    def run(self, number, *command):
        with redis.Redis("127.0.0.1", self.port, number) as client:
            return client.execute_command(*command)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def database(tmp_path_factory):
    database = Database(tmp_path_factory.mktemp("r"))
    yield database
    database.stop()


@pytest.fixture
def problems():
    return []


@pytest.fixture
def connect(problems):
    channels = []

    def connect(where, **settings):
        address = where if isinstance(where, str) else f"127.0.0.1:{where}"
        switch = checked(Switch, dict(channel="sonic", name="leaf", address=address, **settings))
        channels.append(sonic.SonicChannel(switch, Tables(), problems.append))
        return channels[-1]

    yield connect
    for channel in channels:
        channel.close()


@pytest.mark.parametrize("way", ["port", "socket"])
def test_one_poll_gives_counters_buffers_links_and_neighbours(database, connect, way):
    assert set(brief(connect(getattr(database, way)).poll(1000))) == EVERYTHING


def test_a_user_who_may_only_read_hashes_is_enough(database, connect, monkeypatch):
    database.run(
        0, "ACL", "SETUSER", "reader", "on", ">s3cret", "~*", "+select", "+hlen", "+hgetall", "+hmget"
    )
    monkeypatch.setenv("RIGHT", "s3cret")
    monkeypatch.setenv("WRONG", "guess")
    assert (
        set(brief(connect(database.port, username="reader", password={"env": "RIGHT"}).poll(1000)))
        == EVERYTHING
    )
    refused = until_error(connect(database.port, username="reader", password={"env": "WRONG"}))
    assert refused == "switch leaf: the database refused the credentials"


def test_queues_are_passed_on_at_the_switchs_own_period(database, connect):
    database.run(4, "HSET", "FLEX_COUNTER_TABLE|QUEUE", "POLL_INTERVAL", 4000)
    channel, seen = connect(database.port), []
    for second in range(10):
        database.run(2, "HSET", "COUNTERS:oid:q3", "SAI_QUEUE_STAT_PACKETS", second // 4 * 100)
        seen += [(e.time, e.value) for e in channel.poll(second) if getattr(e, "name", "") == "tx_packets"]
    assert seen == [(0, 0), (4, 100), (8, 200)]


def test_a_database_that_dies_is_an_error_until_it_returns(database, connect):
    channel = connect(database.port)
    until_seen(channel, UP)
    database.stop()
    assert until_error(channel, "refused").startswith("switch leaf: ")
    database.start()
    assert until_seen(channel, UP)


def test_a_frozen_database_meets_the_deadline_and_recovers(database, connect):
    channel = connect(database.port, deadline=0.3)
    until_seen(channel, UP)
    database.process.send_signal(signal.SIGSTOP)
    assert until_error(channel) == "switch leaf: no answer within 0.3 s"
    database.process.send_signal(signal.SIGCONT)
    assert until_seen(channel, UP)


def test_damaged_keys_are_counted_and_the_rest_is_read(database, connect, problems):
    database.run(2, "SET", "COUNTERS:oid:q1", "text")
    database.run(2, "HSET", "COUNTERS:oid:q3", "SAI_QUEUE_STAT_BYTES", b"\xff-1")
    database.run(2, "HSET", "COUNTERS_PG_NAME_MAP", "a:b:c", "oid:9")
    assert set(brief(connect(database.port).poll(1000))) == EVERYTHING
    assert problems == ["bad_message"] * 3


def test_an_oversized_name_map_is_counted_and_left_out(database, connect, problems, monkeypatch):
    monkeypatch.setattr(sonic, "MAX_OBJECTS", 100)
    assert {event.port for event in connect(database.port).poll(1000)} == {"Ethernet0", "lossless"}
    assert problems == ["bad_message"]


def test_an_empty_database_is_not_a_healthy_switch(database, connect):
    database.run(2, "FLUSHDB")
    assert until_error(connect(database.port)) == "switch leaf: its counters database names no ports"


@pytest.mark.parametrize(
    ("start", "cause"), [(b"SSH-2.0\r\n", "not that of a Redis"), (b"+", "no answer within")]
)
def test_another_service_or_an_endless_answer_is_an_error(connect, start, cause):
    over = threading.Event()

    def answer(listener):
        with listener.accept()[0] as peer, contextlib.suppress(OSError):
            peer.sendall(start)
            while not over.wait(0.05):
                peer.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        with pytest.raises(FabricwatchError, match=cause):
            connect(listener.getsockname()[1], deadline=0.5).poll(time.time())
        over.set()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tls": {"ca_file": "ca.pem"}}, "has no TLS"),
        ({"password": {"file": "no-such"}}, "cannot read no-such"),
    ],
)
def test_wrong_settings_are_refused_before_any_connection(connect, settings, complaint):
    with pytest.raises(FabricwatchError, match=complaint):
        connect(free_port(), **settings)


def test_a_missing_extra_names_its_install_command(connect, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(FabricwatchError, match=r"fabricwatch\[sonic\]"):
        connect(free_port())
