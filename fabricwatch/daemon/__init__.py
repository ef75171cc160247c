"""The sidecar: drives the engine with the wall clock."""
