"""Text that comes from a file, made fit for a terminal."""

_LONGEST = 1500


def printable(value: object) -> str:
    """Return the text with control characters escaped. A name from a file may hold those of the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def one_line(error: object) -> str:
    """Return a message on one line. A long one loses its middle, and keeps the cause and the cure at its ends."""
    text = str(error)
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
    return printable(text.replace("\n", " "))
