"""A loopback stand-in for NCCL's RAS port, and builders of its reports."""

import contextlib
import json
import socketserver
import threading

OPERATIONS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")
HASH = 0x0B5E55ED00C0FFEE


def process(rank):
    """The address and pid of a rank, with eight to a node."""
    return f"192.0.2.{rank // 8 + 1}", 7000 + rank


def communicator(counts, comm_hash=HASH, secondary_hash="0x1:0x2", errors=None):
    """``counts`` has for each rank its AllReduce count, a dict by operation, "dead", "unresponsive" or "left".

    ``errors`` maps ranks to the result code of their asynchronous error.
    """
    ranks, missing = [], []
    for rank, count in enumerate(counts):
        host, pid = process(rank)
        entry = {"rank": rank, "host": host, "pid": pid, "cuda_dev": rank % 8, "nvml_dev": rank % 8}
        if isinstance(count, str):
            entry["status"] = {"unresponsive": count != "left", "considered_dead": count == "dead"}
            missing.append(entry)
        else:
            flags = dict.fromkeys(("finalize_called", "destroy_flag", "abort_flag"), False)
            entry["status"] = {"init_state": 0, "async_error": (errors or {}).get(rank, 0), **flags}
            launched = count if isinstance(count, dict) else {"AllReduce": count}
            entry["collective_counts"] = dict.fromkeys(OPERATIONS, 0) | launched
            ranks.append(entry)
    return {
        "hash": hex(comm_hash),
        "secondary_hash": secondary_hash,
        "size": len(counts),
        "ranks_count": len(ranks),
        "missing_ranks_count": len(missing),
        "ranks": ranks,
        "missing_ranks": missing,
    }


def json_report(*communicators, timestamp="2026-05-11 09:30:00"):
    return {
        "nccl_version": "2.29.2",
        "cuda_runtime_version": 12080,
        "cuda_driver_version": 12080,
        "timestamp": timestamp,
        "communicators_count": len(communicators),
        "communicators": list(communicators),
        "ras": {"collection_time_sec": 0.004, "timeouts_count": 0},
    }


def text_report(counts, comm_hash=HASH, op="AllReduce"):
    """The verbose text for one communicator whose ranks have launched ``counts`` operations."""
    size, nodes, differ = len(counts), (len(counts) + 7) // 8, len(set(counts)) > 1
    lines = [
        "NCCL version 2.26.5 compiled with CUDA 12.8",
        "CUDA runtime version 12080, driver version 12080",
        "\nJob summary\n===========\n",
        "  Nodes  Processes         GPUs  Processes     GPUs",
        "(total)   per node  per process    (total)  (total)",
        f"{nodes:7}  {min(size, 8):9}  {1:11}  {size:9}  {size:7}",
        "\nCommunicators... (0.00s)\n=============\n",
        "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors",
        "    #  in group  per comm  per node  per comm  in group",
        f"{0:5}  {1:8}  {nodes:8}  {min(size, 8):8}  {size:8}  {size:8}   RUNNING  {'MISMATCH' if differ else 'OK':>6}",
        "\nErrors\n======\n\nWarnings\n========\n",
    ]
    if differ:
        lines.append(f"#0-0 ({comm_hash:016x}) MISMATCH")
        lines.append(f"  Communicator ranks have different {op} operation counts")
        for count in sorted(set(counts), key=lambda count: (-counts.count(count), -count)):
            ranks = [rank for rank in range(size) if counts[rank] == count]
            launched = f"launched up to operation {count}" if count else "not launched any operations"
            if len(ranks) > 1:
                lines.append(f"  {len(ranks)} ranks have {launched}")
            for rank in ranks if len(ranks) == 1 or len(ranks) < size / 2 else ():
                host, pid = process(rank)
                news = f" has {launched}" if len(ranks) == 1 else ""
                lines.append(f"  Rank {rank}{news} -- GPU {rank % 8} managed by process {pid} on node {host}")
    return "\n".join(lines) + "\n\n"


class FakeRas:
    """A context manager that listens on ``address`` and records ``commands``.

    ``report`` may be replaced at any time. It is a JSON report, a text report (the server then knows no
    JSON, like NCCL before 2.28.7), bytes to send as they are, or a function that returns chunks of bytes.
    ``answer`` replaces the reply to SET FORMAT. The first ``frozen`` connections get no reply at all.
    """

    def __init__(self, report, *, answer=None, frozen=0):
        self.report, self.answer, self.frozen = report, answer, frozen
        self.commands = []
        converse = self._converse

        class Handler(socketserver.StreamRequestHandler):
            timeout = 60

            def handle(self):
                with contextlib.suppress(OSError):
                    converse(self.rfile, self.wfile.write)

        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        self._server.daemon_threads = True
        self.address = f"127.0.0.1:{self._server.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Stops listening, as when the job ends."""
        self._server.shutdown()
        self._server.server_close()

    def _converse(self, lines, send):
        if self.frozen > 0:
            self.frozen -= 1
            lines.read()
            return
        for line in lines:
            command, report = line.decode().strip(), self.report
            self.commands.append(command)
            if command in ("STATUS", "VERBOSE STATUS"):
                for chunk in _chunks(report):
                    send(chunk)
                return
            if self.answer is not None:
                send(self.answer)
                if not self.answer:
                    return
            elif command == "SET FORMAT json" and not isinstance(report, str):
                send(b"OK\n")
            else:
                send(f"ERROR: Unknown command {command}\n".encode())


def _chunks(report):
    if callable(report):
        return report()
    if isinstance(report, dict):
        report = json.dumps(report, indent=2) + "\n"
    return [report.encode() if isinstance(report, str) else report]
