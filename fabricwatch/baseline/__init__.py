"""Recording sweeps and jobs, and comparing later runs with them."""
