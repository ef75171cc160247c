"""Rules: pure functions that say what is true of the state now."""
