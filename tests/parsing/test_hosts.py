from random import Random

import pytest

from fabricwatch import events as e
from support.logs import coll, info, read

BOOTSTRAP = "Bootstrap: Using eth0:10.0.0.1<0>"
MESSAGES = [
    "Channel 02/0 : 3[3] -> 11[3] [send] via NET/IB/3/GDRDMA",
    "comm 0x55d0 rank 3 nranks 16 cudaDev 5 busId 5d000 - Init COMPLETE",
    "Using network IB",
    coll().partition("INFO ")[2],
]


def hosts(*lines):
    return [event.host for event in read(*lines) if not isinstance(event, e.Loss)]


@pytest.mark.parametrize(
    "torn",
    [
        coll()[2:],
        "g" + coll()[5:],
        "gpu-" + coll(),
        "gpu-a02:77" + coll(),
        "gpu-a02:77:84 [3] NCC" + coll(),
        "loading shard 12" + coll(),
        "loss 2.31" + coll(),
        info("Connected all ri", "gpu-a02", 77) + coll(),
    ],
)
def test_a_torn_name_is_traced_to_its_host(torn):
    assert hosts(coll(), coll(), coll("gpu-a02", 77), torn)[-1] == "gpu-a01"


def test_a_hosts_very_first_line_may_be_torn():
    assert hosts(coll(), "gpu-a" + coll("gpu-a02", 77), coll("gpu-a02", 77)) == [
        "gpu-a01",
        "gpu-a02",
        "gpu-a02",
    ]


def test_a_torn_first_name_does_not_capture_the_real_one():
    lines = ["xy" + info("cudaDriverVersion 12020"), info(BOOTSTRAP), coll()]
    assert hosts(*lines) == ["gpu-a01", "gpu-a01"]


@pytest.mark.parametrize(
    "pair",
    [("node1", "node11"), ("gpu-11", "gpu-1"), ("job-master-0", "job-worker-0"), ("gpu01", "amdgpu01"),
     ("cnode1", "node1"), ("worker-0", "big-worker-0"), ("3f9a1c0b77de", "3f0b77de11aa")],
)  # fmt: skip
@pytest.mark.parametrize("pid", [4120, 77])
@pytest.mark.parametrize("stamp", ["", "2026-03-02 14:07:11 "])
def test_real_hosts_with_similar_names_and_equal_pids_stay_apart(pair, pid, stamp):
    both = list(zip(pair, (4120, pid), strict=True))
    lines = [info(message, *who) for who in both for message in ("cudaDriverVersion 12020", BOOTSTRAP)]
    lines += [coll(*who) for who in both * 3]
    assert hosts(*(stamp + line for line in lines)) == list(pair) * 4


def test_a_name_that_keeps_coming_is_real_even_without_start_up_lines():
    assert hosts(*[coll("gpu01")] * 2, *[coll("amdgpu01")] * 5)[-3:] == ["amdgpu01"] * 3


def test_full_names_are_cut_at_the_first_dot():
    assert hosts(coll("gpu-a01.example.org")) == ["gpu-a01"]


@pytest.mark.parametrize("names", [("x30c0s19b1n0", "x30c0s1b0n0"), ("stone", "marble"), ("gpu-9", "gpu-10")])
def test_buffers_that_interleave_at_any_byte_invent_no_host(names):
    rng = Random(1)
    writers = [(name, 4120 + 10 * n + k) for n, name in enumerate(names) for k in range(2)]
    start = "".join(info(m, *who) + "\n" for who in writers for m in ("cudaDriverVersion 1", BOOTSTRAP))
    texts = ["".join(info(rng.choice(MESSAGES), *who) + "\n" for _ in range(600)) for who in writers]
    blocks = [text[at : at + 512] for at in range(0, len(texts[0]) - 2000, 512) for text in texts]
    assert {event.host for event in read(start + "".join(blocks))} - {None} == set(names)


def test_a_torn_record_is_a_loss_not_a_call():
    assert [type(event) for event in read(coll()[:90] + coll(), coll()[50:])] == [
        e.Loss,
        e.Collective,
        e.Loss,
    ]
