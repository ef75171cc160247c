"""HTTP: the one server, who may use it, and the one client."""
