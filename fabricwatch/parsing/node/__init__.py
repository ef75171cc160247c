"""What a node's tools and exporters say about its NICs and GPUs."""
