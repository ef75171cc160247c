"""Many nodes: the sidecars' summaries, read back from Prometheus into the one engine."""
