"""The Prometheus rules, as data.

In the texts, ``<name>`` stands for a setting: PromQL and alert templates already use braces and ``$``.
"""

import json
import re
from dataclasses import replace

from fabricwatch.config import Config
from fabricwatch.promql.link_rules import link_group, storm
from fabricwatch.promql.page_rules import page_group
from fabricwatch.promql.rule_parts import (
    PORT,
    SIDECAR_PORT,
    Alert,
    Group,
    Record,
    bracketed,
    slow_interval,
)
from fabricwatch.state.series import TAIL

BASELINE_DAYS = 10  # a week, and time in the queue
PAUSE_SUMMARY = "Pause frames are rising on a port."
ECN_SUMMARY = "Too many packets carry an ECN mark."
PAUSED = """{{ if eq $labels.direction "tx" }}sent{{ else }}received{{ end }}
    {{ $value | printf "%.0f" }} pause frames{{ with $labels.priority }} at priority {{ . }}{{ end }}
    in <window>."""
MARKED = "{{ $value | humanizePercentage }} of packets were marked in <window>; the limit is <ecn_percent>."


def groups(config: Config) -> list[Group]:
    """Every rule, with the settings filled in."""
    buffer, latency = config.buffer, config.latency
    settings = {
        "window": f"{config.prometheus.window}s",
        "job": _string(config.prometheus.job),
        "ecn_ratio": config.ecn.ratio,
        "ecn_percent": f"{config.ecn.ratio * 100:g}%",
        "min_packets": config.ecn.min_packets,
        "buffer_share": buffer.share,
        "buffer_bytes": buffer.share * buffer.capacity_bytes if buffer.capacity_bytes else buffer.bytes,
        "departure": latency.node_departure,
        "wait_share": latency.min_wait_share,
        "multiple": latency.baseline_multiple,
    }

    def fill(text: str) -> str:
        return re.sub(r"<(\w+)>", lambda match: str(settings[match[1]]), text)

    def filled(rule: Alert | Record) -> Alert | Record:
        if isinstance(rule, Alert):
            rule = replace(rule, description=fill(rule.description))
        return replace(rule, expr=fill(rule.expr))

    table = (
        page_group,
        _jobs,
        _latency,
        _fabric,
        link_group,
        _baseline,
        _sidecar,
        _node_exporter,
        _rdma_exporter,
    )
    found = (make(config) for make in table)
    return [replace(group, rules=[filled(rule) for rule in group.rules]) for group in found]


def _string(text: str) -> str:
    """A PromQL string that holds nothing YAML would refuse or take for a line break."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)


def _rose(counter: str) -> str:
    """increase() takes a fall from 100 to 3 for a rise of 3, so ask for one real step up as well."""
    return f"increase({counter}[<window>])\nand changes({counter}[<window>]) > resets({counter}[<window>])"


def _marking(marked: list[str], received: list[str]) -> str:
    """Marked over received packets. Of each list, the first counter that a port has is used."""
    marks = bracketed("\nor\n".join(_rose(counter) for counter in marked))
    packets = "\nor ".join(f"increase({counter}[<window>])" for counter in received)
    packets = bracketed(packets) if received[1:] else packets
    return f"{marks}\n/ ({packets} >= <min_packets>)\n> <ecn_ratio>"


def _peers(name: str, by: str) -> str:
    return f"quantile by ({by}) (0.5,\n  {name}\n  unless bottomk by ({by}) (1, {name})\n)"


def _jobs(config: Config) -> Group:
    stall = Alert(
        "SilentStall",
        """
        min by (job_id) (fabricwatch_job_silence_seconds)
        and
        min by (job_id) (fabricwatch_job_silence_seconds - fabricwatch_job_stall_limit_seconds) > 0
        """,
        "A training job has stopped making progress.",
        "Job {{ $labels.job_id }} has shown no progress on any node for {{ $value | humanizeDuration }}.",
        note="One node going quiet while another goes on is no stall.",
    )
    drift = Alert(
        "DeviationRising",
        "max by (job_id) (fabricwatch_drift_score) > 1",
        "A training job is drifting from its baseline.",
        'The drift score of job {{ $labels.job_id }} is {{ $value | printf "%.2f" }} times its threshold.',
        severity="info",
    )
    steps = Alert(
        "StepTimeHigh",
        "max by (job_id) (fabricwatch_job_step_loss_ratio) > 0",
        "A training job's steps have become slower.",
        "Job {{ $labels.job_id }} loses {{ $value | humanizePercentage }} of its time to slow steps.",
        note="The sidecar that reads the step lines decides, since only it sees batch sizes, saves and evaluation.",
    )
    return Group("fabricwatch-jobs", "Needs sidecars that read the job's logs.", [stall, steps, drift])


def _latency(config: Config) -> Group:
    mean, peers = "fabricwatch:collective_seconds:host", "fabricwatch:collective_seconds:peers"
    total = "fabricwatch:communication_share:host"
    records = [
        Record(
            mean,
            """
            min by (job_id, comm, op, host) (
              rate(fabricwatch_collective_duration_seconds_sum{op!~"Send|Recv"}[<window>])
              / (rate(fabricwatch_collective_duration_seconds_count[<window>]) > 0)
            )
            """,
            "Time per call of the host's latest rank. Time includes waiting, so latest is shortest. "
            "Sends and receives do not involve every rank, and cannot be compared.",
        ),
        Record(
            peers,
            _peers(mean, "job_id, comm, op"),
            "The median of all hosts but the shortest: absent for one host, and unmoved by an early one.",
        ),
        Record(
            "fabricwatch:lateness_share:host",
            f"""
            ({peers} - on (job_id, comm, op) group_right () {mean})
            * max by (job_id, comm, op, host) (rate(fabricwatch_collective_duration_seconds_count[<window>]))
            """,
            "The share of wall time that the others wait for the host.",
        ),
        Record(
            total,
            "min by (job_id, comm, host) (rate(fabricwatch_rank_communication_seconds_total[<window>]))",
            "The share of wall time in all communicators together. Here `comm` groups replicas.",
        ),
        Record(
            "fabricwatch:own_delay_share:host",
            _peers(total, "job_id, comm") + f"\n- on (job_id, comm) group_right () {total}",
            "How much less the host communicates than its replicas. Near 0 if it only passes a delay on.",
        ),
    ]
    variance = Alert(
        "NodeLatencyVariance",
        f"""
        max by (job_id, host) (
          1 - {mean} / on (job_id, comm, op) group_left () {peers}
            > <departure>
          and fabricwatch:lateness_share:host > <wait_share>
          and fabricwatch:lateness_share:host / 2
            <= on (job_id, host) group_left () max by (job_id, host) (fabricwatch:own_delay_share:host)
        )
        """,
        "One node keeps the others waiting.",
        """{{ $labels.host }} arrives late in job {{ $labels.job_id }}: its time in a collective is
        {{ $value | humanizePercentage }} shorter than that of the peers that wait for it.""",
        for_=2 * config.prometheus.window,
        note="One late step stays in the range for a whole window, so lateness has to outlast two.",
    )
    high = Alert(
        "CollectiveLatencyHigh",
        """
        max by (job_id, op) (
          min by (job_id, comm, op) (fabricwatch_collective_transfer_ratio) > <multiple>
          and (
            count by (job_id, comm, op) (fabricwatch_collective_transfer_ratio) > 1
            or count by (job_id, comm, op) (
              count by (job_id, comm, op, host) (fabricwatch_collective_duration_seconds_count)
            ) > 1
          )
          unless on (job_id, comm, op) (
            fabricwatch_collective_duration_seconds_count
            unless on (instance, job_id, comm, op) fabricwatch_collective_transfer_ratio
          )
        )
        """,
        "A collective is slow on every node.",
        """{{ $labels.op }} in job {{ $labels.job_id }} takes {{ $value | printf "%.2f" }} times
        its baseline, waiting excluded; the limit is <multiple>.""",
        note="The transfer is the minimum over all ranks. A partial view takes waiting for slowness, "
        "so this needs two nodes, and a ratio from every sidecar that times the operation.",
    )
    tail = Alert(
        "TailLatencyShift",
        f"max by (job_id, op) (fabricwatch_collective_tail_ratio) > {TAIL}",
        "A collective's slowest transfers have become slower.",
        """At least {{ $value | humanizePercentage }} of {{ $labels.op }} transfers in job {{ $labels.job_id }}
        are well above the baseline's p99.9.""",
    )
    note = "Needs Inspector records from two or more nodes. Keep the rules in one group, in this order."
    return Group("fabricwatch-latency", note, [*records, variance, high, tail], slow_interval(config))


def _fabric(config: Config) -> Group:
    marking = _marking(["fabricwatch_ecn_marked_packets_total"], ["fabricwatch_ecn_observed_packets_total"])
    by_class = f"max by ({PORT}, direction, priority) "
    paused = Record(
        "fabricwatch:paused_share:port",
        by_class + bracketed("clamp_max(rate(fabricwatch_pause_seconds_total[<window>]) > 0, 1)"),
    )
    frames = Record(
        "fabricwatch:pause_frames:rise",
        by_class + bracketed("round(delta(fabricwatch_pause_frames_total[<window>]) > 0)"),
        "delta() takes a reset for no rise, in one pass over the most numerous series.",
    )
    pause = Alert(
        "PfcPauseFrames",
        f"{frames.name}\n+ clamp_max({paused.name}, 0.999999)\nor {frames.name}",
        PAUSE_SUMMARY,
        SIDECAR_PORT
        + """
        {{- $both := printf "%.6f" $value }}{{ $share := reReplaceAll "^[0-9]+" "0" $both }}
        {{ if eq $labels.direction "tx" }}sent{{ else }}received{{ end }}
        {{ reReplaceAll "[.].*" "" $both }} pause frames{{ with $labels.priority }} at priority {{ . }}{{ end }}
        in <window>.
        {{- if ne $share "0.000000" }} Paused {{ humanizePercentage $share }} of the time.{{ end }}""",
        keep_firing_for=config.pause.keep_firing_for,
        note="The value's whole part is the frames, and its fraction the share of time paused: a query in "
        "the template would run for each of thousands of alerts.",
    )
    ecn = Alert(
        "EcnMarkingHigh",
        f"max by ({PORT}) {bracketed(marking)}",
        ECN_SUMMARY,
        f"{SIDECAR_PORT}:\n{MARKED}",
        keep_firing_for=config.ecn.keep_firing_for,
    )
    buffer = Alert(
        "SwitchBufferHigh",
        """
        max by (switch_port, queue) (
          fabricwatch_switch_queue_peak_bytes > <buffer_share> * (fabricwatch_switch_queue_capacity_bytes > 0)
          or (
            fabricwatch_switch_queue_peak_bytes > <buffer_bytes>
            unless fabricwatch_switch_queue_capacity_bytes > 0
          )
        )
        """,
        "A switch queue stays nearly full.",
        """{{ $labels.switch_port }}{{ with $labels.queue }} queue {{ . }}{{ end }}
        peaks at {{ $value | humanize1024 }}B.""",
        for_=config.buffer.for_,
        keep_firing_for=config.buffer.keep_firing_for,
    )
    note = "Needs sidecars that read NIC counters or switch telemetry. Keep the rules in this order."
    rules: list[Alert | Record] = [frames, paused, pause, storm(config, paused.name), ecn, buffer]
    return Group("fabricwatch-fabric", note, rules, slow_interval(config))


def _baseline(config: Config) -> Group:
    regression = Alert(
        "BaselineRegression",
        'max without (verdict) (fabricwatch_baseline_verdict{verdict="regression"}) == 1',
        "The cluster is slower than its baseline.",
        "The latest comparison with {{ $labels.baseline }} found a slower sweep, or wrong values.",
    )
    unchecked = Alert(
        "BaselineUnchecked",
        f"""
        fabricwatch_baseline_verdict{{verdict!~"pass|regression"}} == 1
        or ignoring (verdict)
        time() - fabricwatch_baseline_last_run_timestamp_seconds > {BASELINE_DAYS} * 86400
        """,
        "The baseline check has no usable result.",
        """The latest comparison with {{ $labels.baseline }}
        {{ with $labels.verdict }}ended as {{ . }}{{ else }}is {{ $value | humanizeDuration }} old{{ end }}.""",
    )
    note = "Needs `fabricwatch baseline compare --textfile`, and node_exporter to serve the file."
    return Group("fabricwatch-baseline", note, [regression, unchecked])


def _sidecar(config: Config) -> Group:
    down = Alert(
        "FabricwatchDown",
        "up{job=~<job>} == 0",
        "A fabricwatch sidecar cannot be scraped.",
        "{{ $labels.instance }} does not answer, so faults on its node go unseen.",
        for_=config.prometheus.down_for,
    )
    stuck = Alert(
        "FabricwatchStuck",
        """
        changes(fabricwatch_last_evaluation_timestamp_seconds[<window>]) == 0
        and count_over_time(fabricwatch_last_evaluation_timestamp_seconds[<window>]) > 1
        """,
        "A fabricwatch sidecar has stopped evaluating.",
        "{{ $labels.instance }} answers scrapes, but its main loop stands still and its metrics are old.",
        for_=config.prometheus.down_for,
        note="Asks whether the stamp moves, not how old it is, so a node's wrong clock does not fire it.",
    )
    blind = Alert(
        "FabricwatchBlind",
        'fabricwatch_blind{signal=~"everything|progress|backlog"} == 1 or fabricwatch_source_up == 0'
        "\nor fabricwatch_fleet_up == 0",
        "A fabricwatch sidecar cannot see.",
        """{{ $labels.instance }} {{ if $labels.source }}cannot read its {{ $labels.source }} source
        {{- with $labels.target }} {{ . }}{{ end }}.
        {{- else if eq $labels.signal "progress" }}sees a job but no sign of progress, and would miss a stall.
        {{- else if eq $labels.signal "backlog" }}is behind in reading a log, and would miss a stall of its job.
        {{- else if $labels.signal }}has recognised no job log and no counter.
        {{- else }}is a watcher with no whole answer from Prometheus, so the sidecars page alone.{{ end }}""",
        for_=config.prometheus.blind_for,
        note="Many healthy sites have no timing, pause or ECN signal, so those do not fire.",
    )
    return Group("fabricwatch-sidecar", "Watches the sidecars themselves.", [down, stuck, blind])


def _exporter_alerts(config: Config, exporter: str, pause: str, marking: str) -> list[Alert]:
    port = "{{ $labels.instance }} {{ $labels.device }}{{ with $labels.port }} port {{ . }}{{ end }}"
    pause_hold, ecn_hold = config.pause.keep_firing_for, config.ecn.keep_firing_for
    alerts = [
        Alert("PfcPauseFrames", pause, PAUSE_SUMMARY, f"{port}\n{PAUSED}", keep_firing_for=pause_hold),
        Alert("EcnMarkingHigh", marking, ECN_SUMMARY, f"{port}:\n{MARKED}", keep_firing_for=ecn_hold),
    ]
    # promtool refuses two rules with the same name and labels.
    return [replace(alert, exporter=exporter) for alert in alerts]


def _node_exporter(config: Config) -> Group:
    frames = Record(
        "fabricwatch:ethtool_pause_frames:total",
        """
        label_replace(
          label_replace(
            {__name__=~"node_ethtool_(received|transmitted)_(prio._pause|pfc_ena_frames_pri.|priority_._xoff_nic)|node_ethtool_frames_(received|transmitted)_pripause"},
            "direction", "${1}x", "__name__", ".*_(r|t)(?:eceived|ransmitted)_.*"
          ),
          "priority", "$1", "__name__", ".*_pri(?:o|ority_)?([0-7]).*"
        )
        """,
        "mlx5, bnxt_en, ice and ionic put the direction and the priority in the counter's name.",
    )
    pause = f"{frames.name}\n- {frames.name} offset <window> > 0"
    marking = _marking(
        ["node_infiniband_np_ecn_marked_roce_packets_received_total"],
        ["node_infiniband_port_packets_received_total"],
    )
    note = "For nodes with no sidecar. Pauses need --collector.ethtool; ECN needs node_exporter 1.11."
    alerts = _exporter_alerts(config, "node_exporter", pause, marking)
    return Group("fabricwatch-node-exporter", note, [frames, *alerts], slow_interval(config))


def _rdma_exporter(config: Config) -> Group:
    marked = ["np_ecn_marked_roce_packets", "rx_ecn_marked_pkts", "rx_rdma_ecn_pkts"]
    received = ["rx_roce_only_pkts", "rx_rdma_ucast_pkts", "port_rcv_packets", "rx_pkts"]
    marking = _marking([f"rdma_{name}_total" for name in marked], [f"rdma_{name}_total" for name in received])
    alerts = _exporter_alerts(config, "rdma_exporter", _rose("rdma_roce_pfc_pause_frames_total"), marking)
    note = "For nodes with no sidecar. The ECN counters are those of mlx5, bnxt_re and ionic."
    return Group("fabricwatch-rdma-exporter", note, [*alerts], slow_interval(config))
