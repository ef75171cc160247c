"""Fills in a page's template. Every value is masked, hidden (if asked) and escaped on its way in."""

from collections.abc import Callable

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fabricwatch.errors import plain
from fabricwatch.masking import mask
from fabricwatch.version import __version__

MAX_TEXT = 1200


def render(template: str, hide: Callable[[str], str] = str, **values: object) -> str:
    """``template`` is a path within the package, such as ``report/page.html``."""

    def as_text(value: object) -> object:
        if isinstance(value, Markup):
            return value
        # A cut can halve a name, so the one that shows is made after hiding.
        text = plain(hide(mask(str(value)[: 8 * MAX_TEXT])))
        return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "…"

    environment = Environment(
        loader=PackageLoader("fabricwatch", "."),
        autoescape=True,
        finalize=as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(version=__version__, **values)
