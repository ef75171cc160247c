"""The engine's state as Prometheus metrics."""
