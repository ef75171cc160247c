"""The one error that users see."""


class FabricwatchError(Exception):
    """A wrong setting or an unreadable input. The message is one line that names the cause."""


def reason(error: BaseException) -> str:
    """The cause of a failure in words, without the errno and path that OSError repeats."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__
