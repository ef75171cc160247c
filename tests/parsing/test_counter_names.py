import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.counter_names import CounterNames, raw_value
from fabricwatch.parsing.node.promtext import PromText
from fabricwatch.parsing.switch.gnmic import GnmiTools
from fabricwatch.parsing.tables import Tables


def with_rows(folder, rows):
    (folder / "site.toml").write_text(f"version = 1\n{rows}")
    return CounterNames([folder])


def test_one_row_for_a_new_vendor_serves_the_node_and_both_exporters(tmp_path):
    names = with_rows(
        tmp_path,
        """
        [[counter]]
        name = "pause_seconds"
        ethtool = ["Port.{direction}_xoff_{priority}_ms"]
        scale = 1e-3

        [[counter]]
        name = "ecn_marked_packets"
        sysfs = ["hw_counters/CeSeen"]
        """,
    )
    pause = names.ethtool["Port.tx_xoff_6_ms"]
    assert (pause.direction, pause.priority, pause.divisor) == ("tx", "6", 1000)
    assert names.metrics["node_ethtool_port_transmitted_xoff_6_ms"] == pause
    assert names.metrics["rdma_ceseen_total"] == names.sysfs["hw_counters/CeSeen"]


def test_a_users_row_wins_over_a_shipped_one(tmp_path):
    names = with_rows(
        tmp_path, '[[counter]]\nname = "rx_bytes"\nsysfs = ["counters/port_rcv_data"]\nscale = 8'
    )
    assert names.sysfs["counters/port_rcv_data"].multiplier == 8


def test_a_user_can_add_a_switchs_exporter_and_a_gnmi_path(tmp_path):
    names = with_rows(
        tmp_path,
        """
        [[exporter]]
        metric = "asic_queue_peak_cells"
        name = "queue_peak_bytes"
        scale = 144
        labels = { switch = "instance", port = "interface", queue = "tc" }

        [[gnmi]]
        path = "acme:/ports/port[id={port}]/pfc[class={priority}]/sent"
        name = "pause_frames"
        direction = "tx"
        """,
    )
    (peak,) = PromText(names, "s", "me").parse(
        'asic_queue_peak_cells{instance="tor.dc:80",interface="p1",tc="3"} 10', 1
    )
    assert (peak.host, peak.switch, peak.port, peak.queue, peak.value) == (None, "tor", "p1", "3", 1440)
    event = {
        "tags": {"source": "tor", "port_id": "p1", "pfc_class": "4"},
        "values": {"acme:/ports/port/pfc/sent": 2},
    }
    (pause,) = GnmiTools(Tables([tmp_path]), "s").document(event, 1)
    assert (pause.port, pause.direction, pause.priority) == ("p1", "tx", "4")


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ('[[counter]]\nname = "x"', "needs sysfs or ethtool"),
        ('[[counter]]\nname = "x"\nsysfs = ["../../secret"]', "FOLDER/FILE"),
        ('[[counter]]\nname = "x"\nethtool = ["a{lane}"]', "can be filled in"),
        ('[[counter]]\nname = "x"\nethtool = ["a"]\nunit = "us"', "unknown field"),
        ('[[counter]]\nname = "x"\nethtool = ["a"]\nscale = 0', "scale"),
        ('[[counter]]\nname = "x"\nethtool = ["a"]\nscale = nan', "scale"),
        ('[[counter]]\nname = "x"\nethtool = ["a"]\nscale = 0.5\nwraps_bits = 32', "whole scale"),
        ('[[counter]]\nname = "pause_frames"\nethtool = ["{direction}_a"]', "needs a priority"),
        ('[[exporter]]\nname = "queue_bytes"\nmetric = "a"', "labels.switch"),
        ('[[exporter]]\nname = "x"\nmetric = "a"\nlabels = { switch = "s" }', "labels.port"),
        ('[[gnmi]]\nname = "x"\npath = "/a[id=7]/b"', "path needs"),
    ],
)
def test_a_wrong_row_is_refused_with_its_file_and_cause(tmp_path, row, complaint):
    with pytest.raises(FabricwatchError, match=rf"site\.toml: .* number 1: .*{complaint}"):
        with_rows(tmp_path, row)


def test_the_kernel_stacks_traffic_is_never_taken_for_rdma_traffic():
    traffic = {"rx_packets", "tx_packets", "rx_bytes", "tx_bytes"}
    assert not traffic & {meaning.name for meaning in CounterNames().ethtool.values()}


@pytest.mark.parametrize(
    ("given", "value"), [(str(2**53 + 1), 2**53 + 1), ("1.5e+03", 1500), (7.0, 7), ("0.25", 0.25)]
)
def test_whole_values_stay_whole(given, value):
    assert (raw_value(given), type(raw_value(given))) == (value, type(value))


@pytest.mark.parametrize("given", [None, "NaN", "N/A", 2**64 - 1, "1.8446744073709552e+19"])
def test_an_unreadable_value_is_absent(given):
    assert raw_value(given) is None


@pytest.mark.parametrize("given", [-1, "+Inf", "1e999", "9" * 5000, 10**400, True, "1_0", "²", "", []])
def test_what_cannot_be_a_count_is_refused(given):
    with pytest.raises(ValueError, match="not a count"):
        raw_value(given)
