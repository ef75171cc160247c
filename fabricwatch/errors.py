"""The one error that users see."""


class FabricwatchError(Exception):
    """A wrong setting or an unreadable input. The message is one line that names the cause."""


def missing_extra(what: str, extra: str) -> FabricwatchError:
    return FabricwatchError(f"{what} needs more packages: pip install 'fabricwatch[{extra}]'")


def reason(error: BaseException) -> str:
    """The cause of a failure in words, without the errno and path that OSError repeats."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__


def plain(text: str) -> str:
    """Text from a log or a path, made unable to move a terminal's cursor or to start a new line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c == "\t" else ascii(c)[1:-1] for c in text)
