"""Polls this node's NICs, GPUs, exporters and RAS port."""
