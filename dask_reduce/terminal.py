"""Escaping of control characters, so that text from the data is safe to print."""


def printable(text: str) -> str:
    """`text` on one line, with every non-printable character escaped as `repr` does it."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """`printable`, except that line breaks stay."""
    return "\n".join(map(printable, text.split("\n")))
