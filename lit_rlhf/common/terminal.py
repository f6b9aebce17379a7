"""Text for a terminal, where what users wrote must stay text."""

import re

# Control characters could move the cursor or recolour the screen; bidirectional ones reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters spelled out. Line breaks and tabs stay."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, width: int = 200) -> str:
    """`text` made printable, on one line of at most `width` characters."""
    line = printable(text[: width + 1]).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= width else line[: width - 1] + "…"


def counted(count: int, noun: str) -> str:
    """`3 labels (tie)` from 3 and `label (tie)`."""
    head, bracket, aside = noun.partition(" (")
    return f"{count:,} {head}{'s' * (count != 1)}{bracket}{aside}"
