"""From evidence to incidents.

``evidence`` puts what is known about a job into one form, whatever its source. The detectors in ``stopped``
and ``slow`` each propose hypotheses, and ``judge`` chooses among them.
"""
