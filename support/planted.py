"""Runs the command with a fault or a stand-in planted in its process, where no setting can bring one about.

What is planted is a function without arguments that can be pickled, such as a ``functools.partial``. The
child calls each one before the command starts.
"""

import importlib
import pickle
import sys
from functools import partial


def command_line(*arguments, planted=()):
    """Returns the command line of ``fabricwatch``. With nothing planted, it is the one that users run."""
    program = ["support.planted", pickle.dumps(list(planted)).hex()] if planted else ["fabricwatch"]
    return [sys.executable, "-m", *program, *map(str, arguments)]


def limits(module, **values):
    """Returns what gives a module's limits other values, for those that would take too long to reach."""
    assert values.keys() <= vars(module).keys(), f"{module.__name__} lacks one of {list(values)}"
    return partial(_set_limits, module.__name__, values)


def _set_limits(name, values):
    vars(importlib.import_module(name)).update(values)


if __name__ == "__main__":
    for plant in pickle.loads(bytes.fromhex(sys.argv.pop(1))):
        plant()
    from fabricwatch.cli import main

    main()
