"""From a file's bytes to its lines of text."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator

import charset_normalizer

from lit_rlhf.common import UserError, first_line, require
from lit_rlhf.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Table

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]  # in order of precedence
_OTHER_FILES = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"%PDF-": "a PDF. Save its text as a plain file",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
}
_NAME_IT = "Save it as UTF-8, or name its encoding, as in --data.file_options '{encoding: cp1251}'"


def unpack(data: bytes, name: str) -> bytes:
    """`data`, gunzipped if it is gzipped, whatever the file is called."""
    if not data.startswith(b"\x1f\x8b"):
        return data
    chunks: list[bytes] = []
    unbroken = 0
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            while chunk := stream.read(1 << 20):
                chunks.append(chunk)
                # A tiny archive can hold an endless row. Any valid file has a line or an object end by now.
                unbroken = 0 if re.search(rb'[\n\r}"]', chunk) else unbroken + len(chunk)
                require(unbroken <= 4 * MAX_ROW_CHARACTERS, f"{name}: a row {TOO_LONG}.")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{name} is a damaged gzip file ({first_line(error)}). Fetch it again.") from error
    return b"".join(chunks)


def decode(data: bytes, encoding: str | None, table: Table) -> str:
    """The text of `data`, without a byte-order mark, and with every line break as a line feed."""
    for start, what in _OTHER_FILES.items():
        require(not data.startswith(start), f"{table.name} is {what}.")
    if encoding is None:
        # Short text without a zero byte would pass for UTF-16 too easily.
        allowed = _ENCODINGS[: None if b"\0" in data else 4]
        fitting = charset_normalizer.from_bytes(data, cp_isolation=allowed, preemptive_behaviour=False)
        encoding = min((match.encoding for match in fitting), key=_ENCODINGS.index, default="utf_8")
    if encoding.replace("_", "-") != "utf-8":
        table.remarks.append(f"{encoding.replace('_', '-')} text")
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{table.at(line)}: is not {encoding.replace('_', '-')} text. {_NAME_IT}.") from error
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{table.at(line)}: holds a zero byte, so it is not text. {_NAME_IT}.")
    # Files joined with `cat` have a mark on later lines too, and some old programs end with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def split_lines(text: str) -> Iterator[str]:
    """One line at a time. `str.splitlines` would also split at U+2028, which occurs in prompts."""
    return map(re.Match.group, re.finditer(r"^(?!\Z).*", text, re.MULTILINE))
