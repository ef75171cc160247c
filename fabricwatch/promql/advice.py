"""The next step for each cause, for pages that are made of labels and have no evidence to go by."""

from fabricwatch.verdict import Cause

NEXT_STEPS: dict[Cause, str] = {
    "rank_missing": "Take that rank's stack with py-spy dump --native. The other ranks are only waiting.",
    "rank_crashed": "Read the end of that rank's output and its host's kernel log.",
    "collective_mismatch": "Find the branch or the shape that differs between ranks.",
    "link_fault": "Drain that host, and check its port, cable and switch port.",
    "transport_error": "Check that every peer was alive, and test the hosts against a third with ib_write_bw.",
    "misconfiguration": "Run fabricwatch diagnose on the job's logs: it names the setting.",
    "checkpoint": "Check the storage that the checkpoint goes to.",
    "unknown": "Run fabricwatch diagnose on the job's logs while it hangs: it says what to collect.",
    "compute_straggler": "Check that GPU for throttling, and its host for a busy CPU. Drain it if it stays slow.",
    "workload_imbalance": "Balance the work. No host is at fault.",
    "network_congestion": "Look for incast and uneven hashing towards that port.",
    "pfc_storm": "Check that host's NIC and PCIe link, and drain it if it goes on sending pause.",
    "checkpoint_contention": "Move storage traffic off the training fabric, or stagger the saves.",
}

# The same as an alert's template.
BY_CAUSE = "\n".join(
    f'{{{{- if eq $labels.cause "{cause}" }}}}{step}{{{{ end }}}}' for cause, step in NEXT_STEPS.items()
)
