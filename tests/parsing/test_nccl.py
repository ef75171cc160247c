import pytest

from fabricwatch import events as e
from support.logs import T, coll, info, only, read

B = "comm 0x55d0 rank 3 nranks 16 cudaDev 1 nvmlDev 5 busId 5d000"
OLD = "comm 0x55d0 rank 3 nranks 16 cudaDev 5 busId 5d000"


@pytest.mark.parametrize(
    "place",
    ["transport/net_ib.cc:2451", "misc/argcheck.cc:32 (PtrCheck)", "int ofi::init(ns::plugin_t**, bool):88"],
)
@pytest.mark.parametrize("device", ["3", "15", "-1", "1835627630"])
def test_a_warning_keeps_its_place_whatever_the_prefix(place, device):
    warning = only("", f"[2026-03-02 14:07:11] gpu-a01:4120:4301 [{device}] {place} NCCL WARN odd")
    assert warning == e.NcclWarning(T, "gpu-a01", "job.log", 2, 4120, "odd", place)


@pytest.mark.parametrize(
    "line",
    [
        "gpu-a01:4120:4120 NCCL CALL ncclAllReduce(7f10,7f10,8,7,0,0,0x55d0,0x55e0)",
        "gpu-a01:4120:4120 [1] 665.535802 reg:585 NCCL TRACE NET/OFI Skip registering",
        "gpu-a01:4120:4120 [1] init.cc:10 (f) NCCL ATTN a notice",
        info("AllReduce: 4096 Bytes -> Algo 1 proto 2 time 20.500000"),
        info("AllReduce: 4096 Bytes -> Algo RING proto SIMPLE channel{Lo..Hi}={0..15}"),
        info("transport/net.cc:1290 (recvProxyProgress) -> 6 [Proxy Thread]"),
        info("Channel 00/16 : 0 1 2 3"),
        info("comm 0x55d0 rank 3 nRanks 16 cudaDev 5 busId 5d000 - Abort START"),
        info("comm 0x55d0 rank 16 nranks 16 cudaDev 5 busId 5d000 - Init COMPLETE"),
        info("GPU Direct RDMA Disabled for GPU 5d000 / HCA 1 (distance 7 > 4)"),
    ],
)
def test_predictions_traces_and_detail_are_no_events(line):
    assert read(line) == []


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("", "", {"op": "AllReduce", "bytes": 2048, "datatype": "bfloat16", "nranks": 4, "comm": "0x55d0"}),
        ("stream 0x55e0", "stream (nil)", {"count": 1024}),
        ("sendbuff 0x7f10", "sendbuff (nil)", {"count": 1024}),
        ("[nranks=4] ", "", {"nranks": None}),
        ("0x55e0", "0x55e0 task 0 globalrank 3", {"count": 1024}),
        ("0x7f20", "0x7f20 acc (nil)", {"count": 1024}),
        ("0x55e0", "0x55e0 a suffix of the future", {"count": 1024}),
        ("datatype 9", "datatype 11", {"datatype": "float8e5m2", "bytes": 1024}),
        ("datatype 9", "datatype 40", {"datatype": "40", "bytes": None}),
        ("root 0", "root 3", {"root": 3}),
        ("AllReduce", "AllToAllPivot", {"op": "AllToAllPivot"}),
    ],
)
def test_collective_layouts(before, after, expected):
    events = read(*[coll().replace(before, after)] * 3)
    assert [{name: getattr(event, name) for name in expected} for event in events] == [expected] * 3


@pytest.mark.parametrize(
    ("message", "state", "comm_id", "split"),
    [
        (f"{OLD} - Init COMPLETE", "ready", None, None),
        (f"{OLD} commId 0x0c4 - Init COMPLETE", "ready", "0xc4", None),
        (f"{B} commId 0xc4 - Init START", "starting", "0xc4", None),
        (f"ncclCommInitRankConfig {B} commId 0xc4 - Init COMPLETE", "ready", "0xc4", None),
        (f"[Rank 3] ncclCommInitRank {B} commId 0xc4 - Init START", "starting", "0xc4", None),
        (f"ncclCommSplit {B} parent 0x99 color 7 key 3 commId 0xc4 - Init START", "starting", "0xc4", "/7"),
        (f"ncclCommSplit {B} parent 0x99 color -7 key 3- Init START", "starting", None, "/-7"),
        (f"ncclCommSplit {B} parent 0x99 splitCount 2 color 7 key 3- Init START", "starting", None, "2/7"),
        (f"ncclCommSplit {B} parent 0x99 childCount 2 color 7 key 3 - Init COMPLETE", "ready", None, "2/7"),
        (f"F {B} commId 0xc4 parent 0x99 childCount 2 color 7 key 3 - Init START", "starting", "0xc4", "2/7"),
        (f"{OLD} commId 0xc4 localSize 464 used 99 bytes on core 4 - Init COMPLETE", "ready", "0xc4", None),
        (f"{OLD} - Destroy COMPLETE", "destroyed", None, None),
        (f"{OLD} commId 0xc4 - Abort COMPLETE", "aborted", "0xc4", None),
    ],
)
def test_communicator_layouts(message, state, comm_id, split):
    assert only(info(message)) == e.Communicator(
        None, "gpu-a01", "job.log", 1, 4120, state, "0x55d0", 3, 16, comm_id, None, 5, "5d000",
        split and "0x99", split,
    )  # fmt: skip


def test_the_layout_line_gives_the_number_of_nodes():
    event = only(info("comm 0x55d0 rank 3 nRanks 16 nNodes 2 localRanks 8 localRank 3 MNNVL 0"))
    assert (event.state, event.nnodes) == ("layout", 2)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Channel 02/0 : 3[3] -> 11[3] [send] via NET/IB/3/GDRDMA", ("NET/IB", "send", 3, True)),
        (
            "Channel 05/1 : 3[3] -> 11[4] [send] via NET/IB/4(4)/GDRDMA(PCI)/Shared",
            ("NET/IB", "send", 4, True),
        ),
        ("Channel 00 : 3[5d000] -> 11[b000] [receive] via NET/Socket/0", ("NET/Socket", "receive", 0, False)),
        ("Ring 00 : 3 -> 11 [send] via NET/AWS Libfabric/1", ("NET/AWS Libfabric", "send", 1, False)),
        (
            "Channel 00/0 : 3[c] -> 11[d] [send] via NET/IB/0 comm 0x55d0 nRanks 16",
            ("NET/IB", "send", 0, False),
        ),
        ("Channel 00/0 : 3[3] -> 11[4] via P2P/direct pointer", ("P2P", None, None, None)),
        ("Channel 00 : 3[3] -> 11[4] via SHM/direct/direct", ("SHM", None, None, None)),
        ("Channel 00 : 3[3] -> 11[4] via direct shared memory", ("SHM", None, None, None)),
    ],
)
def test_channel_layouts(message, expected):
    c = only(info(message))
    assert (c.sender, c.receiver, c.transport, c.direction, c.device_index, c.gpudirect) == (3, 11, *expected)


@pytest.mark.parametrize(
    ("line", "facts"),
    [
        ("NCCL version 2.21.5+cuda12.4", {"version": "2.21.5"}),
        ("RCCL version : 2.22.3-HEAD:abc", {"version": "2.22.3"}),
        (info("NCCL version 2.27.7+cuda12.9"), {"version": "2.27.7"}),
        (info("Bootstrap : Using [0]eth0:10.0.0.11<0>"), {"bootstrap": "eth0:10.0.0.11"}),
        (info("Bootstrap: Using eth0:10.0.0.11<0>"), {"bootstrap": "eth0:10.0.0.11"}),
        (info("Using network AWS Libfabric"), {"network": "AWS Libfabric"}),
        (info("NET/OFI Selected provider is efa, fabric is efa (found 4 nics)"), {"provider": "efa"}),
        (info("NCCL_IB_HCA set by environment to mlx5_0,mlx5_1."), {"NCCL_IB_HCA": "mlx5_0,mlx5_1"}),
        (info("NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'"), {"gpudirect_disabled": "mlx5_0"}),
        (info("Connected all rings, use ring PXN 0 GDR 1"), {"ring_gpudirect": "1"}),
        (info("RAS client listening socket at 127.0.0.1<28028>"), {"ras": "127.0.0.1<28028>"}),
        (
            info("NET/IB : Using [0]mlx5_0:1/RoCE [1]mlx5_1:1:0:2/RoCE [RO]; OOB eth0:10.0.0.11<0>"),
            {"rdma_devices": "mlx5_0/RoCE mlx5_1/RoCE", "out_of_band": "eth0:10.0.0.11"},
        ),
        (info("NET/IB : Using {[0] mlx5_0:1/IB, [1] mlx5_1:1/IB}"), {"rdma_devices": "mlx5_0/IB mlx5_1/IB"}),
    ],
)
def test_start_up_facts(line, facts):
    assert {event.name: event.value for event in read(line)} == facts


PEER = "Got completion from peer 10.0.0.12<40312> with"
NAMED = "status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0)"
GIDS = "localGid ::ffff:10.8.3.11 remoteGids::ffff:10.8.3.12"
ALL = {"peer": "10.0.0.12", "local": "::ffff:10.8.3.11", "remote": "::ffff:10.8.3.12", "device": "mlx5_3"}


@pytest.mark.parametrize(
    ("message", "details"),
    [
        ("NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129", ""),
        (f"NET/IB : {PEER} error 12, opcode 0, len 0, vendor err 129", "peer"),
        (f"NET/IB : {PEER} error 12, opcode 0, len 0, vendor err 129 (Recv) {GIDS.replace('Gids', 'Gid ')}", "peer local remote"),
        (f"NET/IB : {PEER} status=12 opcode=0 len=0 vendor err 129 (Send) {GIDS}", "peer local remote"),
        (f"NET/IB/GIN: {PEER} status=12 opcode=0 len=0 vendor err 129 (Send) hca mlx5_3", "peer device"),
        (f"NET/IB: {PEER} {NAMED} reqSize=8 vendor_err=129 req_type=Send {GIDS} hca mlx5_3", " ".join(ALL)),
        (f"NET/IB: {PEER} {NAMED} vendor_err=129 qp_num=7 {GIDS} hca mlx5_3", " ".join(ALL)),
    ],
)  # fmt: skip
def test_completion_errors_are_read_as_warnings_demoted_or_bare(message, details):
    for line in (f"gpu-a01:4120:4301 [3] net_ib.cc:1 NCCL WARN {message}", info(message), message):
        fault = read(line)[-1]
        assert (fault.name, fault.details or {}) == ("retry_exceeded", {k: ALL[k] for k in details.split()})


@pytest.mark.parametrize(
    ("message", "device"),
    [
        ("Got async event : port error", None),
        ("mlx5_3:1 Got async event : port error", "mlx5_3"),
        ("mlx5_3:1 Got async error event: port error", "mlx5_3"),
        ("mlx5_3:1 Got non-fatal async event: port error(10)", "mlx5_3"),
        ("mlx5_3:1 async fatal event: local catastrophic error", "mlx5_3"),
    ],
)
def test_asynchronous_events(message, device):
    fault = only(info(f"NET/IB : {message}"))
    assert (fault.name, (fault.details or {}).get("device")) == ("port_error", device)
