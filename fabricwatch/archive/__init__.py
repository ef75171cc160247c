"""The stored baseline, and the times that it leads one to expect."""
