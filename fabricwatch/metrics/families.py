"""Every metric of a sidecar and of the watcher. The manual's list of metrics is generated from this table."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    kind: Literal["counter", "gauge", "summary", "histogram"]
    text: str
    labels: str = ""  # Their names, with spaces between. "..." stands for more that depend on the input.
    note: str = ""  # What the manual adds to the text that is served.


_PORT = "host device port switch_port queue"
_NIC = "host device port"
_WRITER = "job_id host slot rank group_rank stream"
_INCIDENT = "job_id state cause reason severity owner action culprit culprit_host workload user job_namespace next_step"

PORTS = {
    "pause_frames": Family(
        "counter", "Pause frames.", f"{_PORT} direction priority",
        "The direction is `rx` when the neighbour pauses this port, and `tx` when this port pauses its neighbour.",
    ),
    "pause_seconds": Family("counter", "Time paused.", f"{_PORT} direction priority"),
    "pfc_watchdog_events": Family("counter", "Times that a switch's PFC watchdog fired.", _PORT),
    "pfc_watchdog_stormed": Family("gauge", "1 while the PFC watchdog has a queue stopped.", _PORT),
    "lossless_drops": Family(
        "counter", "Packets dropped from a class that PFC protects.", f"{_PORT} priority",
        "That is a priority or queue that this link has ever paused.",
    ),
    "ecn_marked_packets": Family("counter", "Packets with an ECN mark.", _PORT),
    "ecn_observed_packets": Family("counter", "All packets over the same intervals as the marked ones.", _PORT),
    "congestion_notifications": Family("counter", "CNPs, FECNs and BECNs.", f"{_PORT} counter"),
    "transmit_wait_ticks": Family("counter", "InfiniBand's time waiting for credit, in the vendor's ticks.", _PORT),
    "rdma_received_bytes": Family("counter", "RDMA traffic received.", _NIC),
    "rdma_transmitted_bytes": Family("counter", "RDMA traffic sent.", _NIC),
    "rdma_received_packets": Family("counter", "RDMA packets received.", _NIC),
    "rdma_retransmissions": Family("counter", "Retransmissions and timeouts, on ports in use.", f"{_PORT} counter"),
    "link_up": Family("gauge", "0 while a port in use is down.", _PORT),
    "link_downs": Family("counter", "Times that a port in use went down.", _PORT),
    "link_errors": Family("counter", "Symbol, CRC and uncorrectable FEC errors, on ports in use.", f"{_PORT} counter"),
    "saturated": Family(
        "gauge", "1 for a hardware counter that is stuck at its maximum.", f"{_PORT} counter",
        "Its own series is then absent.",
    ),
    "switch_queue_peak_bytes": Family("gauge", "A queue's latest peak.", "switch_port queue"),
    "switch_queue_capacity_bytes": Family("gauge", "A queue's capacity.", "switch_port queue"),
    "switch_queue_occupancy_bytes": Family(
        "histogram", "A queue's occupancy, as sampled.", "switch_port queue le",
        "It runs from 4 KiB to 64 MiB and has no sum. At most 4,096 queues that have held over 4 KiB have one.",
    ),
    "nic_info": Family("gauge", "1, with an RDMA device's interface and address.", "host device netdev address"),
    "link_info": Family(
        "gauge", "1, with the NIC that a switch port leads to.", "switch_port host device interface",
        "Where the device is not known, `interface` holds the neighbour's port id.",
    ),
    "gpu_utilisation_ratio": Family(
        "gauge", "The share of time that a GPU ran a kernel.", "host gpu", "One that waits in a collective is busy."
    ),
    "gpu_throttled": Family("gauge", "1 for each reason that a GPU's clock is held down.", "host gpu reason"),
}  # fmt: skip

JOBS = {
    "incident": Family(
        "gauge", "1 for each open incident.", _INCIDENT,
        "This is the sidecar's own view. Unlike a page's, its labels follow the verdict.",
    ),
    "incident_pid": Family(
        "gauge", "The process id of a rank that an incident accuses.", "job_id culprit culprit_host culprit_pod rank"
    ),
    "job_ranks": Family("gauge", "Ranks that this sidecar sees.", "job_id"),
    "job_silence_seconds": Family(
        "gauge", "Time since the last progress.", "job_id", "It is absent while nothing shows progress."
    ),
    "job_stall_limit_seconds": Family("gauge", "The silence that is a stall now.", "job_id"),
    "job_step_seconds": Family("gauge", "Recent step time.", "job_id"),
    "job_step_loss_ratio": Family(
        "gauge", "The share of time lost to slow steps that no collective timing explains.", "job_id",
        "It is present only while StepTimeHigh fires.",
    ),
    "drift_score": Family("gauge", "The drift score, as a multiple of its threshold.", "job_id", "It is 0 in a stall."),
    "collective_duration_seconds": Family(
        "summary", "A rank's time in one operation, waiting included.", "job_id host comm op rank",
        "The rank is that within `comm`.",
    ),
    "rank_communication_seconds": Family(
        "counter", "A rank's time in all operations.", "job_id host comm rank",
        "`comm` is the communicator of its replicas.",
    ),
    "collective_transfer_ratio": Family(
        "gauge", "Transfer time as a multiple of its baseline.", "job_id comm op",
        "It is what most recent steps reached, for the worst size, over the ranks that this sidecar sees.",
    ),
    "collective_tail_ratio": Family(
        "gauge", "The share of transfers that are surely above their p99.9 limit.", "job_id comm op",
        "It is absent until there are enough samples.",
    ),
    "slow_collectives": Family("counter", "Single collectives above the limit that their baseline sets.", "job_id"),
}  # fmt: skip

SIDECAR = {
    "build_info": Family("gauge", "1, with the version and the host.", "version host"),
    "last_evaluation_timestamp_seconds": Family(
        "gauge", "When the rules last ran.", "", "It stops if the main loop is stuck."
    ),
    "alerts_firing": Family("gauge", "Open alerts.", "name severity"),
    "source_up": Family(
        "gauge", "1 if the last poll worked.", "source target",
        "The sources are `logs`, `sysfs`, `scrape`, `kernel`, `ras`, `probe`, `nvml`, `gnmi`, `sonic`, `snmp`, `otlp` "
        "and `otlp_sender`. A RAS port on which nothing listens is 1. `otlp` is 0 once no switch has sent a known "
        "metric for 2 minutes, and `otlp_sender` once that switch has been silent for 3.",
    ),
    "blind": Family(
        "gauge", "1 while a signal is missing.", "signal",
        "`everything` means that nothing has been recognised, `progress` that a running job shows nothing from which "
        "a stall could be seen, and `backlog` that reading is behind. The others are `timing`, `pause` and `ecn`.",
    ),
    "lines": Family("counter", "Lines read."),
    "events": Family("counter", "Events.", "kind"),
    "problems": Family("counter", "Bad lines, failed sends and other losses.", "reason"),
}  # fmt: skip

SUMMARY = {
    "job_info": Family(
        "gauge", "1, with a job's host, its scheduler's names for it and its set-up.",
        "job_id host workload user pod namespace job_pod job_namespace signals version network gpudirect",
        "`job_pod` and `job_namespace` repeat two labels that a scrape may also set.",
    ),
    "job_world_size": Family("gauge", "Ranks in the job's largest communicator.", "job_id"),
    "job_watched_timestamp_seconds": Family(
        "gauge", "Up to when the job's signs of progress have been read.", "job_id phase",
        "The phase is `starting`, `running` or `finishing`, or says why other nodes may hear nothing: `checkpoint`, "
        "`evaluation`, `serving`, `graphs` or `suspended`.",
    ),
    "job_event_timestamp_seconds": Family("gauge", "When the job started, last moved, stalled or saved.", "job_id event"),
    "job_end_timestamp_seconds": Family("gauge", "When the job ended.", "job_id outcome", "It stays for 5 minutes."),
    "job_step_baseline_seconds": Family("gauge", "The job's usual step time.", "job_id"),
    "job_alive": Family("gauge", "1 while something shows that the job is still there.", "job_id"),
    "job_blind": Family(
        "gauge", "1 while a job's summary lacks something.", "job_id signal",
        "Its `counts` do not compare, a log has a `backlog`, or its `summary` or `evidence` did not fit.",
    ),
    "rank_pid": Family(
        "gauge", "A rank's process id, with its identity and set-up.", "job_id slot host rank gpu device ..."
    ),
    "rank_gone_timestamp_seconds": Family("gauge", "When a rank's process was found gone.", "job_id slot"),
    "rank_stopped_timestamp_seconds": Family("gauge", "When a rank's process was found stopped.", "job_id slot"),
    "rank_calls": Family(
        "gauge", "Collectives that a rank has queued in a communicator.",
        "job_id slot comm comm_rank nranks state counted timed", "They compare where `counted` is `all`.",
    ),
    "rank_transfers": Family(
        "gauge", "Sends or receives that a rank has queued for a peer.", "job_id slot comm direction peer"
    ),
    "rank_call_order": Family(
        "gauge", "Which of a stalled rank's latest calls were of this kind, one bit for each.",
        "job_id slot comm direction peer word",
    ),
    "rank_dispute": Family("gauge", "A rank's call where this node's ranks first disagreed, packed.", "job_id slot comm"),
    "comm_signatures": Family("gauge", "Signatures of a communicator's latest calls, packed.", "job_id comm word"),
    "probe_calls": Family(
        "gauge", "Calls that a stalled rank has queued, started and finished, by the probe.",
        "job_id slot comm direction peer state comm_rank nranks process",
    ),
    "probe_signatures": Family(
        "gauge", "Signatures of the calls around a stalled rank's position, packed.", "job_id slot comm word"
    ),
    "probe_chunks": Family(
        "gauge", "Chunks that have left or arrived on a stalled rank's connection.",
        "job_id slot comm peer channel use state",
    ),
    "probe_wire_ratio": Family(
        "gauge", "A slow connection's wait on the wire, as a multiple of its best.", "job_id slot comm peer"
    ),
    "fault_timestamp_seconds": Family(
        "gauge", "When an error that the job has not outlived was logged.", f"{_WRITER} signature uncaught ..."
    ),
    "kernel_fault_timestamp_seconds": Family(
        "gauge", "When the kernel logged a GPU or link error.", "host signature ...", "It stays for an hour."
    ),
    "timeout_timestamp_seconds": Family("gauge", "When PyTorch's watchdog gave up on a collective.", f"{_WRITER} group op"),
    "timeout_waited_seconds": Family("gauge", "How long it had waited.", f"{_WRITER} group op"),
    "timeout_position": Family("gauge", "The number of the collective that timed out.", f"{_WRITER} group op"),
    "timeout_elements": Family("gauge", "The size of the collective that timed out.", f"{_WRITER} group op"),
    "group_enqueued": Family("gauge", "Collectives queued, by PyTorch's message.", f"{_WRITER} group reason"),
    "group_completed": Family("gauge", "Collectives completed, by PyTorch's message.", f"{_WRITER} group reason"),
    "verdict_timestamp_seconds": Family(
        "gauge", "When an incident in this sidecar's own view began.",
        "job_id cause confidence severity owner reason action next_step view state",
    ),
    "verdict_culprit": Family("gauge", "1 for each part of that incident's culprit.", "job_id cause kind name"),
    "port_sign_timestamp_seconds": Family("gauge", "Since when a port has shown a sign of trouble.", f"{_PORT} sign"),
    "port_sign_level": Family("gauge", "The strength of that sign.", f"{_PORT} sign"),
}  # fmt: skip

WATCHER = {
    "fleet_up": Family("gauge", "1 if the watcher's latest verdict had a whole answer from Prometheus."),
    "fleet_incident": Family(
        "gauge", "1 for each incident that the watcher finds.", _INCIDENT, "It is absent while `fabricwatch_fleet_up` is 0."
    ),
    "fleet_incident_pages_after_seconds": Family("gauge", "The silence at which a warning about a hang pages.", _INCIDENT),
    "fleet_culprit": Family(
        "gauge", "1 for each host that such an incident names.", "job_id cause host", "There are at most 16."
    ),
    "fleet_sidecars": Family("gauge", "Sidecars in and out of the watcher's view.", "state"),
    "fleet_verdict_timestamp_seconds": Family("gauge", "When the watcher last judged, with its version.", "version"),
    "fleet_verdict_seconds": Family("gauge", "How long the latest verdict took."),
}  # fmt: skip

FAMILIES = PORTS | JOBS | SIDECAR | SUMMARY | WATCHER
