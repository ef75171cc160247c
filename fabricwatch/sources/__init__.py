"""Inputs: everything that reads a file, a device or a socket."""
