"""Drives the engine from saved files or a pipe. The daemon is the third driver."""
