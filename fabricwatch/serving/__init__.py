"""HTTP: the one server, and who may use it."""
