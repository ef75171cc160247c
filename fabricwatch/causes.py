"""The causes that an incident can have: one row for each, with who should act and how.

A row holds the defaults. A detector or a signature that knows more overrides them.
"""

from typing import Literal, NamedTuple

Owner = Literal["job", "operator"]
Action = Literal["drain", "requeue", "fix", "investigate"]


class Cause(NamedTuple):
    owner: Owner
    action: Action
    next_step: str
    # For the manual: what proves it, and whom it then names.
    proof: str = ""
    names: str = "Nobody."
    # Once proved, it pages at once. The others could still be a pause that ends by itself.
    is_final: bool = False
    # The network is a natural suspect, so the verdict says why it isn't, where that can be shown.
    may_clear_network: bool = False
    # Among incidents of one severity, those that merely describe a job come later.
    listed: int = 0
    # A slowdown that never pages, however much it costs.
    never_pages: bool = False
    # What explains a slowdown better than this, and replaces it.
    outranked_by: frozenset[str] = frozenset()


_EXPLANATIONS = frozenset(
    {"compute_straggler", "network_congestion", "link_fault", "pfc_storm", "checkpoint_contention"}
)

CAUSES: dict[str, Cause] = {
    "rank_missing": Cause(
        "job", "investigate",
        "Take that rank's stack with py-spy dump --native. The other ranks are only waiting.",
        proof="A rank is behind in a group and waits for nobody, is stopped while others run, or has a call that its GPU "
        "never started.",
        names="Those ranks.",
        may_clear_network=True,
    ),
    "rank_crashed": Cause(
        "job", "investigate",
        "Read the end of that rank's output and its host's kernel log.",
        proof="A rank's own fatal error, an Xid on its GPU, a kill, its process gone, or its node lost to Slurm.",
        names="That rank, or only its host. An error on every rank accuses no host.",
        is_final=True, may_clear_network=True,
    ),
    "collective_mismatch": Cause(
        "job", "fix",
        "Find the branch or the shape that differs between ranks.",
        proof="Ranks made different operations or sizes at one position.",
        names="A strict minority.",
        is_final=True, may_clear_network=True,
    ),
    "link_fault": Cause(
        "operator", "drain",
        "Drain that host, and check its port, cable and switch port.",
        proof="A port in use went down, or one endpoint is common to all failed connections. Or the job slowed just as a "
        "link on its path fell in speed or began to lose packets.",
        names="The host, device and switch port.",
        is_final=True,
    ),
    "transport_error": Cause(
        "operator", "requeue",
        "Check that every peer was alive, and test the hosts against a third with ib_write_bw.",
        proof="A network error that proves no place, such as one between a lone pair.",
        is_final=True,
    ),
    "misconfiguration": Cause(
        "job", "fix",
        "Run fabricwatch diagnose on the job's logs: it names the setting.",
        proof="A known set-up fault, a bridge's address announced, mixed versions, sockets where RDMA exists, or GPUDirect "
        "off.",
        names="The hosts that have the fault.",
        is_final=True, listed=1,
    ),
    "checkpoint": Cause(
        "job", "investigate",
        "Check the storage that the checkpoint goes to.",
        proof="A save never ended, or a rank is still writing, while the others wait.",
        names="The rank that is behind, or the only one with no timeout.",
        may_clear_network=True,
    ),
    "unknown": Cause(
        "job", "investigate",
        "Run fabricwatch diagnose on the job's logs while it hangs: it says what to collect.",
        proof="The job stopped, and nothing proves why. The verdict shows where each rank stood, and what to collect.",
        may_clear_network=True, never_pages=True, outranked_by=_EXPLANATIONS,
    ),
    "compute_straggler": Cause(
        "operator", "investigate",
        "Check that GPU for throttling, and its host for a busy CPU. Drain it if it stays slow.",
        proof="The same rank is late, step after step or in three bursts, with more work than its replicas. Or its GPU "
        "became throttled just as the steps slowed.",
        names="That rank, or all the slow ranks of a host.",
        may_clear_network=True,
    ),
    "workload_imbalance": Cause(
        "job", "fix",
        "Balance the work. No host is at fault.",
        proof="Replicas wait for each other for 10% of the step, and no one of them is the cause.",
        may_clear_network=True, listed=2, never_pages=True, outranked_by=_EXPLANATIONS,
    ),
    "network_congestion": Cause(
        "operator", "investigate",
        "Look for incast and uneven hashing towards that port.",
        proof="Transfer time is up on every rank. Without timings, steps are 15% longer, and marks or a full queue came "
        "with that.",
        names="The receiver or uplink with over 1% of packets marked, a full queue or high transmit wait.",
        outranked_by=frozenset({"pfc_storm", "link_fault"}),
    ),
    "pfc_storm": Cause(
        "operator", "drain",
        "Check that host's NIC and PCIe link, and drain it if it goes on sending pause.",
        proof="A NIC sends pause for over half the time for 10 s, or a switch's watchdog fires.",
        names="That NIC. Those that receive pause are victims.",
        is_final=True,
    ),
    "checkpoint_contention": Cause(
        "operator", "fix",
        "Move storage traffic off the training fabric, or stagger the saves.",
        proof="Transfers are slow, and the slow steps fall within saves.",
        outranked_by=frozenset({"pfc_storm", "network_congestion"}),
    ),
    "unexplained_slowdown": Cause(
        "job", "investigate",
        "Run fabricwatch diagnose on the job's logs: it gives the first slow step, and what began then.",
        proof="Step lines show a lasting rise or costly spikes, and nothing else explains them.",
        names="Nobody. What began at that moment is a lead.",
        listed=1, never_pages=True, outranked_by=_EXPLANATIONS | {"unknown"},
    ),
}  # fmt: skip
