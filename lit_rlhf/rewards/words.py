"""Splitting text of any script into words or tokens, with no language data."""

import unicodedata

import regex

from lit_rlhf.models.text import as_sentence as as_sentence

# Scripts that put no space between words. Each of their characters counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_CHARACTER = regex.compile(rf"[{_UNSPACED}]\p{{M}}*")
# Not \w of the standard library, which ends a word at each combining mark, such as a vowel in Hindi.
_RUN = r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*"
_TERM, _TOKEN = regex.compile(_RUN), regex.compile(rf"{_RUN}|\S\p{{M}}*")


def spaced(text: str) -> str:
    """`text` in one Unicode form, with spaces around the characters of scripts that have none."""
    return text if text.isascii() else _CHARACTER.sub(r" \g<0> ", unicodedata.normalize("NFC", text))


def words(text: str) -> list[str]:
    """What white space separates: `Don't stop.` has 2."""
    return spaced(text).split()


def tokens(text: str) -> list[str]:
    """Runs of letters and digits, and each other visible character, in lower case: `Don't stop.` has 5."""
    return _TOKEN.findall(spaced(text).casefold())


def terms(text: str) -> list[str]:
    """The tokens that are not punctuation or symbols: `Don't stop.` has 3."""
    return _TERM.findall(spaced(text).casefold())
