"""Streaming analyser of NCCL logs and fabric telemetry.

The names in ``__all__`` are the public Python API. Every sub-module is internal.
"""

from fabricwatch.errors import FabricwatchError
from fabricwatch.frames import load_events

__version__ = "0.1.0"
__all__ = ["FabricwatchError", "__version__", "load_events"]
