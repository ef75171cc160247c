"""Detectors for a job that runs on, and is slow.

Every module here has ``propose(case, findings)``, which yields hypotheses with the share of the step time that
each costs. ``diagnosis.slowdowns`` follows them over time.
"""
