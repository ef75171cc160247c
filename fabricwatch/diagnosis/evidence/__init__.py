"""What is known about one job, in the one form that detectors read. ``case`` is the way in."""
