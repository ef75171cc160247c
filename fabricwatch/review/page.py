"""The review as one HTML page, which loads nothing and runs no script."""

from datetime import tzinfo

from fabricwatch.report import canvas
from fabricwatch.report.templates import render
from fabricwatch.review import pictures, tables, words
from fabricwatch.review.document import PARTS, Review
from fabricwatch.verdict import listed

MAX_JOBS = 100


def as_html(review: Review, zone: tzinfo | None) -> str:
    drawing = canvas.Canvas(zone, str)
    with canvas.style():
        drawn = {
            draw.__name__: draw(review, drawing)
            for draw in (
                pictures.over_time,
                pictures.causes,
                pictures.failures_against_expected,
                pictures.jobs_of_hosts,
            )
        }
    parts = [(part, value) for part in PARTS if (value := getattr(review.split, part))]
    return render(
        "review/page.html", review=review, scope=tables.scope(review, zone), pictures=drawn, parts=parts,
        colours=pictures.COLOURS, jobs=tables.job_table(review, zone, MAX_JOBS), tables=tables, words=words,
        listed=listed,
    )  # fmt: skip
