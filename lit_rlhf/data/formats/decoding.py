"""From a file's bytes to its text."""

import codecs
import gzip
import io
import re
import zlib

from lit_rlhf.common import UserError, first_line, require
from lit_rlhf.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Table

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FILES = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"%PDF-": "a PDF. Save its text as a plain file",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
}
_NAME_IT = "Save it as UTF-8, or name its encoding, as in --data.file_options '{encoding: cp1251}'."
UNDECODED = re.compile("[\udc80-\udcff]")
"""Stands for a byte that was not UTF-8, so that the error can name its row."""


def unpack(data: bytes, name: str) -> bytes:
    """`data`, gunzipped if it is gzipped, whatever the file is called."""
    if not data.startswith(b"\x1f\x8b"):
        return data
    chunks: list[bytes] = []
    unbroken = 0
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            while chunk := stream.read(1 << 20):
                chunks.append(chunk)
                # A tiny archive can hold an endless row. Any sound file has a line or an object end by now.
                unbroken = 0 if re.search(rb'[\n\r}"]', chunk) else unbroken + len(chunk)
                require(unbroken <= 4 * MAX_ROW_CHARACTERS, f"{name}: a row {TOO_LONG}.")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{name} is a damaged gzip file ({first_line(error)}). Fetch it again.") from error
    return b"".join(chunks)


def decode(data: bytes, encoding: str | None, table: Table) -> str:
    """The text of `data`, without a byte-order mark, and with every line break as a line feed."""
    for start, what in _OTHER_FILES.items():
        require(not data.startswith(start), f"{table.name} is {what}.")
    named = encoding or _marked_encoding(data)
    if named is None or codecs.lookup(named).name == "utf-8":
        text = _utf8_or_windows(data, table, surely_utf8=named is not None)
    else:
        text = _decode_as(data, named, table)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise UserError(f"{table.name}, line {line}: holds a zero byte, so it is not text. {_NAME_IT}")
    # Files joined with `cat` have a mark on later lines too, and some old programs end with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _marked_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark shows itself by a zero in every other byte.
    even, odd = data[0:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) > len(data[:400]) / 8 and min(even, odd) * 10 < max(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _decode_as(data: bytes, encoding: str, table: Table) -> str:
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{table.name}, line {line}: is not {encoding} text. {_NAME_IT}") from error
    table.remarks.append(f"{encoding} text")
    return text


def _utf8_or_windows(data: bytes, table: Table, surely_utf8: bool) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        text = data.decode(errors="surrogateescape")
    undecoded = len(UNDECODED.findall(text))
    sound = len(re.findall("[^\0-\x7f\udc80-\udcff]", text))
    if surely_utf8 or (sound and sound * 4 >= undecoded):
        return text  # UTF-8 with damage, which is reported row by row
    # Western text has an accent here and there. Whole words of high bytes are another script's code page.
    if other_script := re.search(rb"[\x80-\xff]{5}", data):
        line = data.count(b"\n", 0, other_script.start()) + 1
        raise UserError(f"{table.name}, line {line}: is neither UTF-8 nor Windows-1252. {_NAME_IT}")
    return _decode_as(data, "cp1252", table)
