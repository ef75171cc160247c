"""The alerts' conditions: what is true now, given the state."""
