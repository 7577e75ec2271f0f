"""Names come from other people's files, and must not steer a terminal."""


def printable(text: str, *, keep: str = "") -> str:
    """`text` with each control character, other than those in `keep`, spelled out as Python would."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
