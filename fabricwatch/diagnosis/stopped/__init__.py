"""Detectors for a job that has failed or stopped.

Every module here has ``propose(case)``, which yields each hypothesis that its evidence supports. None calls
another, and none needs to know what the others find: that is the judge's work.
"""
