"""Where a job should write NCCL's files, so that the daemon and the Slurm epilog both find them."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

SITE_SETTINGS = Path("/etc/fabricwatch/fabricwatch.toml")  # the unit's and the epilog's
SITE_FOLDER = "/var/log/nccl"
# The epilog knows a job's files by this part of their names. It is empty outside Slurm.
JOB_TAG = "${SLURM_JOB_ID:+.job$SLURM_JOB_ID}"


def followed_folder(globs: Sequence[str], host: str) -> str | None:
    """Returns a folder in which the daemon would follow this host's ``nccl.HOST.PID.log``, if there is one."""
    for glob in globs or [SITE_FOLDER]:
        pattern = os.path.abspath(f"{glob}/*" if os.path.isdir(glob) else glob)
        folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        is_followed = fnmatchcase(f"{folder}/nccl.{host}.1.job1.log", pattern.replace("**/", ""))
        if is_followed and folder.isprintable() and os.path.isdir(folder):
            return folder
    return None
