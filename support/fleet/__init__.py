"""Sidecars, Prometheus and its kin on loopback, and simulated jobs to play to them."""
