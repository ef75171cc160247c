"""What tests and benchmarks share: stand-ins, real programs on loopback, log builders and scoring."""
