"""The sources without which a kind of fault cannot be seen."""

from dataclasses import replace

from fabricwatch.simulate.options import VERSIONS, Options, release

_WITH_INSPECTOR = [version for version in VERSIONS if release(version) >= (2, 28)]


def timing(options: Options) -> Options:
    """Inspector records, sampled often enough to catch each operation on most steps."""
    if options.release < (2, 28):
        options = replace(options, nccl=_WITH_INSPECTOR[options.seed % len(_WITH_INSPECTOR)])
    interval = min(options.inspector_interval, 0.1) if options.sampled else options.inspector_interval
    return replace(options, inspector=True, inspector_interval=interval)


def silence(options: Options) -> Options:
    """Progress that carries a time, and something to show that time went on after it."""
    dated = options.has_inspector or (options.coll_lines and options.stamped)
    return replace(
        options,
        trainer=options.trainer or not dated,
        watchdog=options.watchdog or not (options.nics or options.switches),
    )
