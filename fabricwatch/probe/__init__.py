"""Builds the probe, the NCCL profiler plugin whose source is in ``probe/``."""
