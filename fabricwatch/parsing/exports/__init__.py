"""Exports from log stores: which layout a file has, and the line that each of its records holds."""
