"""The v2c codec against pysnmp's."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyasn1.codec.ber import decoder, encoder
from pysnmp.proto.api import v2c

from fabricwatch.sources.switch.snmp_wire import answer, request

OIDS = st.builds(
    lambda root, parts: (*root, *parts),
    st.sampled_from([(1, 3), (1, 0), (0, 0), (2, 999)]),
    st.lists(st.integers(0, 2**32 - 1), max_size=30),
)
VALUES = st.one_of(
    st.integers(-(2**31), 2**31 - 1).map(lambda n: (v2c.Integer(n), n, False)),
    st.integers(0, 2**32 - 1).map(lambda n: (v2c.Counter32(n), n, True)),
    st.integers(0, 2**32 - 1).map(lambda n: (v2c.Gauge32(n), n, False)),
    st.integers(0, 2**64 - 1).map(lambda n: (v2c.Counter64(n), n, False)),
    st.binary(max_size=300).map(lambda text: (v2c.OctetString(text), text, False)),
    st.sampled_from([v2c.TimeTicks(5), v2c.IpAddress("192.0.2.1"), v2c.NoSuchObject("")]).map(
        lambda value: (value, None, False)
    ),
)
quick = settings(deadline=None, max_examples=50, derandomize=True)


def response(bindings, number=7):
    message = v2c.apiMessage.get_response(decoded(request(b"word", number, (1, 3), 1)))
    v2c.apiPDU.set_varbinds(v2c.apiMessage.get_pdu(message), bindings)
    return encoder.encode(message)


def decoded(datagram):
    return decoder.decode(datagram, asn1Spec=v2c.Message())[0]


@quick
@given(st.binary(min_size=1, max_size=300), st.integers(0, 2**31 - 1), OIDS, st.integers(1, 300))
def test_pysnmp_reads_our_requests(community, number, oid, repetitions):
    message = decoded(request(community, number, oid, repetitions))
    pdu = v2c.apiMessage.get_pdu(message)
    assert (bytes(message["community"]), pdu["request-id"]) == (community, number)
    assert (pdu["non-repeaters"], pdu["max-repetitions"]) == (0, repetitions)
    assert [tuple(name) for name, _ in v2c.apiPDU.get_varbinds(pdu)] == [oid]


@quick
@given(st.lists(st.tuples(OIDS, VALUES), max_size=8))
def test_we_read_pysnmps_responses(rows):
    datagram = response([(oid, value[0]) for oid, value in rows])
    assert answer(datagram, b"word", 7) == (0, [(oid, *value[1:]) for oid, value in rows])


def test_a_late_answer_is_passed_over_and_another_communitys_is_refused():
    assert answer(response([], number=6), b"word", 7) is None
    with pytest.raises(ValueError, match="not a response of this agent"):
        answer(response([]), b"other", 7)


def test_every_cut_is_refused_and_no_changed_byte_raises_anything_else():
    whole = response([((1, 3, 6, 30065, n), v2c.Counter64(2**63)) for n in range(8)])
    for at in range(len(whole)):
        with pytest.raises(ValueError, match=r"cut short|not an SNMP"):
            answer(whole[:at], b"word", 7)
        for byte in (0, 1, 0x30, 0x7F, 0x80, 0x84, 0xFF):
            with contextlib.suppress(ValueError):
                answer(whole[:at] + bytes([byte]) + whole[at + 1 :], b"word", 7)
