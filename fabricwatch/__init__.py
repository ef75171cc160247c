"""Streaming analyser of NCCL logs and fabric telemetry.

The names in ``__all__`` are the public Python API. Every sub-module is internal.
"""

from fabricwatch.api import diagnose, load_jobs
from fabricwatch.errors import FabricwatchError
from fabricwatch.frames import load_events
from fabricwatch.version import __version__

__all__ = ["FabricwatchError", "__version__", "diagnose", "load_events", "load_jobs"]
