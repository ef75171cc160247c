"""From bytes to a line's parts: its wrapping, launcher labels, host and time stamp."""
