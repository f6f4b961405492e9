"""Text that comes from a file, made fit for a terminal."""

_LONGEST = 1500


def printable(value: object) -> str:
    """Names come from the file, and may hold the terminal's control characters."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def one_line(error: object) -> str:
    """A message on one line. A long one loses its middle, since the cause is at its start and the cure at its end."""
    text = str(error)
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
    return printable(text.replace("\n", " "))
