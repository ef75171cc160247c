"""Live channels to switches, and the wiring file."""
