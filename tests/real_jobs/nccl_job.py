"""Runs four ranks of nccl_rank.py, on two pretend hosts."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support.services import free_port, wait_for
from tests.real_jobs.tools import HERE

RANKS, FAULTY_RANK, FAULTY_HOST = 4, 3, "node-2"
# Below the ports that the kernel hands out by itself.
FIRST_PORT, PORTS_FOR_EACH = 24000, 200
SETTINGS = {
    "NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,BOOTSTRAP,ENV,COLL", "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_SOCKET_FAMILY": "AF_INET", "NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none", "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_CUMEM_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0", "NCCL_MAX_NCHANNELS": "1", "NCCL_MAX_P2P_NCHANNELS": "1", "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple", "NCCL_BUFFSIZE": "262144",
}  # fmt: skip


class Library(NamedTuple):
    path: Path
    symbols: Path  # the offsets of its CUDA functions
    stand_in: Path


def prepare(path, folder):
    """Builds the stand-in, and lists the functions that it replaces."""
    library = Library(path, folder / "symbols", folder / "no_gpu.so")
    build = ["cc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o", library.stand_in]
    subprocess.run([*build, HERE / "no_gpu.c"], check=True)
    listed = subprocess.check_output(["nm", path], text=True)
    library.symbols.write_text(
        "\n".join(re.findall(r"(?m)^\w+ [tTW] (?:cuda[A-Z]\w+|ncclGetVersion)$", listed))
    )
    return library


class Job:
    """Its logs go to ``folder/logs``. ``variables`` are added to each rank's environment."""

    def __init__(self, library, folder, fault="none", **variables):
        self.logs, self.scratch, self.ras = folder / "logs", folder / "scratch", f"127.0.0.1:{free_port()}"
        self.logs.mkdir()
        self.scratch.mkdir()
        (self.scratch / "barrier").write_bytes(bytes(8 * RANKS))
        self.environment = SETTINGS | variables | {
            "NCCL_COMM_ID": f"127.0.0.1:{free_port()}", "NCCL_RAS_ADDR": self.ras,
            "NCCL_DEBUG_FILE": str(self.logs / "nccl.%h.%p.log"), "LD_PRELOAD": str(library.stand_in),
            "JOB_NCCL": str(library.path), "JOB_SYMBOLS": str(library.symbols), "JOB_SCRATCH": str(self.scratch),
            "JOB_FAULT": fault, "JOB_FAULTY_RANK": str(FAULTY_RANK), "WORLD_SIZE": str(RANKS),
            "PORTS": str(PORTS_FOR_EACH),
        }  # fmt: skip
        self.ranks = []

    def __enter__(self):
        for rank in range(RANKS):
            own = {
                "RANK": rank,
                "NCCL_HOSTID": f"node-{1 + rank // 2}",
                "FIRST_PORT": FIRST_PORT + rank * PORTS_FOR_EACH,
            }
            environment = self.environment | {name: str(value) for name, value in own.items()}
            self.ranks.append(subprocess.Popen([sys.executable, HERE / "nccl_rank.py"], env=environment))
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.kill()
            rank.wait()

    def _wait_for(self, pattern, count):
        def is_there():
            found = len(list(self.scratch.glob(pattern))) == count
            assert found or all(rank.poll() is None for rank in self.ranks), (
                f"a rank has died: see {self.logs}"
            )
            return found

        wait_for(is_there, f"the job's {pattern}", 180)

    def wait_for_fault(self):
        """Returns the time of the fault."""
        self._wait_for("fault", 1)
        return os.path.getmtime(self.scratch / "fault")

    def wait_for_last_step(self):
        self._wait_for("done-*", RANKS)

    def leave(self):
        (self.scratch / "leave").touch()
        assert [rank.wait(30) for rank in self.ranks] == [0] * RANKS
