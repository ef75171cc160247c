"""The same alerts as Prometheus rules, generated from the settings."""
