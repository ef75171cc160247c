"""The verdict and the review, for programs. The analyser is imported only when one of these is called."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fabricwatch.errors import FabricwatchError

if TYPE_CHECKING:
    import pandas

    from fabricwatch.config import Config
    from fabricwatch.verdict import Report

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath]


def diagnose(paths: Paths, *, timezone: str | None = None, config: StrPath | None = None) -> "Report":
    """Returns the document that ``fabricwatch diagnose --json`` prints, for one path or for several.

    If its ``events`` are empty, nothing was recognised, and having no incident says nothing about the job.
    Raises FabricwatchError for a wrong setting, or for input that cannot be read.
    """
    from fabricwatch.drivers.analysis import Analysis

    analysis = Analysis(_settings(timezone, config))
    analysis.read(_some(paths))
    return analysis.report()


def load_jobs(
    paths: Paths, *, sacct: Paths = (), timezone: str | None = None, config: StrPath | None = None
) -> "pandas.DataFrame":
    """Returns the ``jobs`` of ``fabricwatch review``, one to a row, with a column for each part of ``seconds``.

    It reads in this process. ``attrs`` has the review's ``blind_spots``, and the files that were ``skipped``.
    Raises FabricwatchError for a wrong setting, a path that does not exist, or an export that cannot be read.
    """
    from fabricwatch.review.reading import review
    from fabricwatch.review.summary import jobs_frame

    found = review(_some(paths), _listed(sacct), _settings(timezone, config))
    frame = jobs_frame(found.jobs)
    frame.attrs = {"blind_spots": found.blind_spots, "skipped": found.skipped}
    return frame


def _listed(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, (str, os.PathLike)) else [Path(path) for path in paths]


def _some(paths: Paths) -> list[Path]:
    """Refuses an empty list, such as a glob that matched nothing, which would otherwise read standard input."""
    if not (found := _listed(paths)):
        raise FabricwatchError("no file or folder was given")
    return found


def _settings(timezone: str | None, config: StrPath | None) -> "Config":
    from fabricwatch.config import load_config

    return load_config(Path(config) if config else None, {} if timezone is None else {"timezone": timezone})
