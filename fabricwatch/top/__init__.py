"""A live terminal view of a running daemon."""
