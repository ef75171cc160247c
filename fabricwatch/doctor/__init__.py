"""What this node lets fabricwatch see, and the settings that would show more."""
