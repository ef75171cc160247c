"""Every scenario by name."""

from fabricwatch.simulate.scenarios import hangs, healthy, quiet, rough, setup, slowdowns, steps
from fabricwatch.simulate.scene import Scenario

SCENARIOS: dict[str, Scenario] = (
    healthy.SCENARIOS
    | quiet.SCENARIOS
    | hangs.SCENARIOS
    | setup.SCENARIOS
    | slowdowns.SCENARIOS
    | steps.SCENARIOS
    | rough.SCENARIOS
)
ALIASES = {"hang_default_logs": "unknown"}
