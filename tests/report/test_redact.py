import pytest

from fabricwatch.report.redact import Redactor

NAMES = {"gpu-02": "host", "c001": "host", "stone": "host", "leaf1": "switch", None: "host"}


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("gpu-02:41:42 [0] NCCL INFO GPU-02", "host-A:41:42 [0] NCCL INFO host-A"),
        ("logs/nccl_gpu-02.4100.log.gz:7", "logs/nccl_host-A.4100.log.gz:7"),
        ("gpu-02.hpc.acme.xyz-pid40.log gpu-02.log", "host-A-pid40.log host-A.log"),
        ("gpu-02 waits for gpu-021 in gpu-[01-04]", "host-A waits for host-B in host-C"),
        ("leaf1:Ethernet3/1 and stone, a milestone", "switch-A:Ethernet3/1 and host-A, a milestone"),
        ("closed by remote peer orion.lab<4312>", "closed by remote peer host-A<4312>"),
        ("connect to store.acme.com:29500.", "connect to host-A:29500."),
        ("eth0:10.0.0.7<0> ::ffff:10.0.0.7 10.0.0.7:80", "eth0:address-A<0> address-A address-A:80"),
        ("ib0:fe80::ba59:9f03:d4:12%ib0<0>", "ib0:address-A%ib0<0>"),
        ("gid 0000:0000:0000:0000:0000:ffff:0a00:0007 is 10.0.0.7", "gid address-A is address-A"),
        ("[2001:db8::1]:80, 2001:db8::1: refused", "[address-A]:80, address-A: refused"),
        ("b8:59:9f:d4:12:34 B859.9FD4.1234 b859:9f03:00d4:1234", "address-A address-A address-B"),
        ("mail ada.l+ml@acme.com or ada@build-box", "mail email-A or email-B"),
        ("GPU-5d1e0c3a-77b2-4f10-9a6e-0123456789ab", "GPU-guid-A"),
        ("Port GUID: 0x0002c90300a1b2c3 H-0002c90300a1b2c3", "Port GUID: address-A H-address-A"),
        (
            "https://***@minio:9000/x s3://team-data/y acme.com",
            "https://***@host-A:9000/x s3://host-B/y host-C",
        ),
        ("HTTPConnectionPool(host='tracker', port=80)", "HTTPConnectionPool(host='host-A', port=80)"),
        ('connection to server at "pg.db" failed', 'connection to server at "host-A" failed'),
        (
            "trying to connect to (orion, 29500) at lyra:6379",
            "trying to connect to (host-A, 29500) at host-B:6379",
        ),
        ("Could not resolve host: vega", "Could not resolve host: host-A"),
    ],
)
def test_a_name_gets_one_stand_in_wherever_it_is(text, hidden):
    assert Redactor(NAMES)(text) == hidden


@pytest.mark.parametrize(
    "text",
    [
        "12:30:45.120 NCCL 2.28.9+cuda12.9 [0000:1b:00.0] mlx5_0:1",
        "c10::Error in c10d::ProcessGroupNCCL::run, torch.distributed.elastic.agent",
        "commId 0x9c001e07b22d5a6f train.log:12 on every host that waits",
        "raised at train.py:1204 in scipy.io, shape (4, 4096), http://localhost:80",
    ],
)
def test_what_a_vendor_needs_is_left(text):
    assert Redactor(NAMES)(text) == text


def test_a_host_that_one_quote_gives_away_is_replaced_in_all_text():
    hide = Redactor(NAMES, ["GET http://model-store/a and http://data/b"])
    assert hide("model-store is down, so no data") == "host-A is down, so no data"
