"""Accepting a cluster: sweeps against a specification, and rounds of pairs that find a bad node."""
