"""Finds, reads and follows log files."""
