"""Archived latencies, and what later runs look like beside them.

The daemon imports ``expected``, so nothing is imported here.
"""
