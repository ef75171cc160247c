"""From a job's state to its verdict: the cause, the culprit and the proof. Pure, like the rules."""
