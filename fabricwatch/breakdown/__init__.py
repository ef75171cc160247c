"""Where the time goes: communication against the step, by operation, waiting against transfer."""
