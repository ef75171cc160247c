"""``fabricwatch review``: where a cluster's GPU-hours went, and which hosts keep killing jobs."""
