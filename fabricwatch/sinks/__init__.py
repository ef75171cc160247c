"""Outputs: terminal, JSON Lines, metrics, HTTP and Alertmanager."""
