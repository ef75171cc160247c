"""What switches say about their ports and queues."""
