"""Parsers: bytes in, events out. They touch no file, socket or clock."""
