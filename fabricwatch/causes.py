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
        may_clear_network=True,
    ),
    "rank_crashed": Cause(
        "job", "investigate",
        "Read the end of that rank's output and its host's kernel log.",
        is_final=True, may_clear_network=True,
    ),
    "collective_mismatch": Cause(
        "job", "fix",
        "Find the branch or the shape that differs between ranks.",
        is_final=True, may_clear_network=True,
    ),
    "link_fault": Cause(
        "operator", "drain",
        "Drain that host, and check its port, cable and switch port.",
        is_final=True,
    ),
    "transport_error": Cause(
        "operator", "requeue",
        "Check that every peer was alive, and test the hosts against a third with ib_write_bw.",
        is_final=True,
    ),
    "misconfiguration": Cause(
        "job", "fix",
        "Run fabricwatch diagnose on the job's logs: it names the setting.",
        is_final=True, listed=1,
    ),
    "checkpoint": Cause(
        "job", "investigate",
        "Check the storage that the checkpoint goes to.",
        may_clear_network=True,
    ),
    "unknown": Cause(
        "job", "investigate",
        "Run fabricwatch diagnose on the job's logs while it hangs: it says what to collect.",
        may_clear_network=True, never_pages=True, outranked_by=_EXPLANATIONS,
    ),
    "compute_straggler": Cause(
        "operator", "investigate",
        "Check that GPU for throttling, and its host for a busy CPU. Drain it if it stays slow.",
        may_clear_network=True,
    ),
    "workload_imbalance": Cause(
        "job", "fix",
        "Balance the work. No host is at fault.",
        may_clear_network=True, listed=2, never_pages=True, outranked_by=_EXPLANATIONS,
    ),
    "network_congestion": Cause(
        "operator", "investigate",
        "Look for incast and uneven hashing towards that port.",
        outranked_by=frozenset({"pfc_storm", "link_fault"}),
    ),
    "pfc_storm": Cause(
        "operator", "drain",
        "Check that host's NIC and PCIe link, and drain it if it goes on sending pause.",
        is_final=True,
    ),
    "checkpoint_contention": Cause(
        "operator", "fix",
        "Move storage traffic off the training fabric, or stagger the saves.",
        outranked_by=frozenset({"pfc_storm", "network_congestion"}),
    ),
    "unexplained_slowdown": Cause(
        "job", "investigate",
        "Run fabricwatch diagnose on the job's logs: it gives the first slow step, and what began then.",
        listed=1, never_pages=True, outranked_by=_EXPLANATIONS | {"unknown"},
    ),
}  # fmt: skip
