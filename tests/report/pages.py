"""Running a command in this process, and reading the page that it writes."""

import base64
import re

from typer.testing import CliRunner

from fabricwatch.cli import app


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, standalone_mode=False)


def section(html, name):
    return re.search(rf'<section id="{name}">(.*?)</section>', html, re.S)[1]


def drawn_text(html):
    pictures = (base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)', html))
    return "\n".join(text for svg in pictures for text in re.findall(r"<text[^>]*>([^<]*)", svg))
