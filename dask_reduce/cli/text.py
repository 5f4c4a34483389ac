"""Users' text, made safe to print."""


def printable(text: str) -> str:
    """Text on one line, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
