"""From bytes to a line's parts: its encoding, wrapping, launcher labels, host and time stamp."""
