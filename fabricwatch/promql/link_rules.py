"""The Prometheus rules for links: those of rules/links.py, with the same names, labels and thresholds."""

from fabricwatch.alerting.links import LEAST_PEERS, LEAST_WAIT
from fabricwatch.config import Config
from fabricwatch.promql.rule_parts import (
    PORT,
    SIDECAR_PORT,
    Alert,
    Group,
    Record,
    bracketed,
    duration,
    slow_interval,
)

LEAST_PACKETS = 100_000
BUSY_BYTES = 100_000  # a second; below this a port carries keep-alives
LEAST_PAST = 10  # samples


def link_group(config: Config) -> Group:
    rules = [*_state(config), *_losses(config), *_waiting(config)]
    note = "Needs sidecars that read NIC counters or switch telemetry. Keep the rules in this order."
    return Group("fabricwatch-links", note, rules, slow_interval(config))


def _rise(counter: str, span: str = "<window>") -> str:
    """increase() extrapolates, and would make two events of one."""
    return f"{counter}\n- min_over_time({counter}[{span}])"


def _by_port(expr: str, *more: str) -> str:
    return f"max by ({', '.join([PORT, *more])}) {bracketed(expr)}"


def _state(config: Config) -> list[Alert]:
    span = duration(config.link.flap_window)
    down = Alert(
        "LinkDown",
        f"min by ({PORT}) (fabricwatch_link_up) == 0",
        "A link in use is down.",
        f"{SIDECAR_PORT} is down.",
    )
    flapping = Alert(
        "LinkFlapping",
        _by_port(_rise("fabricwatch_link_downs_total", span)) + f" >= {config.link.flaps}",
        "A link keeps going down.",
        f"{SIDECAR_PORT} went down {{{{ $value }}}} times in {span}.",
        keep_firing_for=config.link.keep_firing_for,
        note="Subtracts the minimum, since increase() extrapolates and could make two events of one.",
    )
    return [down, flapping]


def _losses(config: Config) -> list[Alert]:
    hold, ratio = config.link.keep_firing_for, config.link.retransmit_ratio
    rose = SIDECAR_PORT + ':\n{{ $labels.counter }} rose by {{ $value | printf "%.0f" }} in <window>.'
    errors = Alert(
        "LinkErrors",
        _by_port(_rise("fabricwatch_link_errors_total"), "counter") + " > 0",
        "A link is corrupting data.",
        rose,
        keep_firing_for=hold,
    )
    retransmits = bracketed(_rise('fabricwatch_rdma_retransmissions_total{counter="retransmits"}'))
    packets = bracketed(_rise("fabricwatch_rdma_received_packets_total"))
    again = Alert(
        "RdmaRetransmissions",
        _by_port(
            f"{bracketed(_rise('fabricwatch_rdma_retransmissions_total'))} > 0\n"
            f"unless {retransmits} <= {ratio} * {LEAST_PACKETS}\n"
            f"unless {retransmits} <= ignoring (counter) group_left () {ratio} * {packets}",
            "counter",
        ),
        "A NIC has to send packets again.",
        rose,
        keep_firing_for=hold,
        note="Every timeout counts. Plain retransmits count only as a share of the packets.",
    )
    drops = Alert(
        "LosslessDrops",
        _by_port(_rise("fabricwatch_lossless_drops_total"), "priority") + " > 0",
        "A lossless class is dropping packets.",
        SIDECAR_PORT
        + """
        dropped {{ $value | printf "%.0f" }} packets{{ with $labels.priority }} at priority {{ . }}{{ end }}
        in <window>.""",
        keep_firing_for=hold,
    )
    return [errors, again, drops]


def _waiting(config: Config) -> list[Alert | Record]:
    rate, busy, peers, alone = (f"fabricwatch:transmit_wait:{n}" for n in ("port", "busy", "peers", "alone"))
    sent, multiple = "fabricwatch_rdma_transmitted_bytes_total", config.link.wait_multiple
    past = f"{alone}[1d] offset <window>"
    records = [
        Record(
            rate,
            f"""
            label_replace(
              label_replace(
                max by ({PORT}) (rate(fabricwatch_transmit_wait_ticks_total[<window>])),
                "kind", "nic", "switch_port", ""
              ),
              "kind", "switch", "switch_port", ".+"
            )
            """,
            "Ticks a second. A tick's length is the vendor's own, so NICs and switches are judged apart.",
        ),
        Record(
            busy,
            f"""
            {rate} and on ({PORT}) rate({sent}[<window>]) > {BUSY_BYTES}
            or {rate} > 0 unless on ({PORT}) {sent}
            """,
            "Idle ports never wait, and would make every busy one stand out.",
        ),
        Record(
            peers,
            f"""
            quantile by (kind) (0.5, {busy} unless topk by (kind) (1, {busy}))
            and count by (kind) ({busy}) > {LEAST_PEERS}
            """,
            "The median of all busy ports but the highest.",
        ),
        Record(alone, f"{busy} > 0 unless on (kind) {peers}", "The past of a port with too few peers."),
    ]
    high = Alert(
        "TransmitWaitHigh",
        f"""
        max by ({PORT}) (
          {rate} > on (kind) group_left () {multiple} * {peers}
          or (
            {rate} > {multiple} * quantile_over_time(0.5, {past})
            and count_over_time({past}) >= {LEAST_PAST}
            unless on (kind) {peers}
          )
        ) >= {LEAST_WAIT:.0f}
        """,
        "A port waits unusually long for credit to send.",
        f"{SIDECAR_PORT}\nwaits {{{{ $value | humanize }}}} ticks a second, over {multiple:g} times the usual.",
        for_=config.prometheus.window,
        keep_firing_for=config.link.keep_firing_for,
        note="One burst stays in the range for a window, so the wait has to outlast it.",
    )
    return [*records, high]


def storm(config: Config, paused_share: str) -> Alert:
    events = bracketed(_rise("fabricwatch_pfc_watchdog_events_total"))
    watchdog = f"fabricwatch_pfc_watchdog_stormed == 1\nor {events} > 0"
    return Alert(
        "PfcStorm",
        f"{paused_share} > {config.pause.storm_share}\nor {_by_port(watchdog)}",
        "A port is in a pause storm.",
        SIDECAR_PORT
        + """
        {{- if $labels.direction }}
        {{ if eq $labels.direction "tx" }}pauses its neighbour{{ else }}is paused{{ end }}
        {{ $value | humanizePercentage }} of the time.
        {{- else }}: the PFC watchdog has fired.{{ end }}""",
        keep_firing_for=config.pause.keep_firing_for,
    )
