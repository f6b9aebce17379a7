"""From a file's bytes to its lines of text.

charset_normalizer is not used: it goes by how natural the text looks, so it misreads some valid UTF-8, takes
damaged UTF-8 for Windows-1252, and refuses short Windows-1252 files.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator

from lit_rlhf.common import UserError, first_line, require
from lit_rlhf.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, NumberedRows, Table

_OTHER_FILES = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"%PDF-": "a PDF. Save its text as a plain file",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
}
_PUNCTUATION = "…‘’“”„•–—«»\xa0".encode("cp1252")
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
    encoding = encoding or _encoding_of(data, table)
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    if not is_utf8:
        table.remarks.append(f"{encoding} text")
    try:
        # Damage in UTF-8 is kept, so that `refuse_undecoded` can name its row.
        text = data.decode(encoding, "surrogateescape" if is_utf8 else "strict")
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{table.at(line)}: is not {encoding} text. {_NAME_IT}.") from error
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{table.at(line)}: holds a zero byte, so it is not text. {_NAME_IT}.")
    # Files joined with `cat` have a mark on later lines too, and some old programs end with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _encoding_of(data: bytes, table: Table) -> str:
    if (marked := json.detect_encoding(data)) in ("utf-8-sig", "utf-16", "utf-32"):  # by a byte-order mark
        return marked.removesuffix("-sig")
    # UTF-16 without a mark shows itself by a zero in every other byte.
    even, odd = data[0:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) > len(data[:400]) / 8 and min(even, odd) * 10 < max(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    # Windows-1252 is rarely valid UTF-8 by chance, so valid characters among invalid bytes mean damage.
    valid = data.decode(errors="ignore")
    non_ascii = len(valid) - len(valid.encode("ascii", "ignore"))
    if 4 * non_ascii >= len(data) - len(valid.encode()):
        return "utf-8"
    # Western text has an accent here and there. Whole words of high bytes are another script's code page.
    for run in re.finditer(rb"[\x80-\xff]{5,}", data):
        if len(run[0].translate(None, _PUNCTUATION)) > 2:
            line = data.count(b"\n", 0, run.start()) + 1
            raise UserError(f"{table.at(line)}: is neither UTF-8 nor Windows-1252. {_NAME_IT}.")
    return "cp1252"


def refuse_undecoded(rows: NumberedRows) -> NumberedRows:
    """Turn each row that holds damaged UTF-8 into a `BadRow`."""
    problem = f"holds bytes that are not UTF-8, unlike the rest of the file. {_NAME_IT}"
    for place, row in rows:
        # repr spells such a byte out, at any depth.
        cells = {} if isinstance(row, BadRow) else row
        damaged = [key for key, cell in cells.items() if re.search(r"(?<!\\)\\udc[89a-f]", repr((key, cell)))]
        yield place, BadRow(problem, damaged[0]) if damaged else row


def split_lines(text: str) -> Iterator[str]:
    """One line at a time. `str.splitlines` would also split at U+2028, which occurs in prompts."""
    return map(re.Match.group, re.finditer(r"^(?!\Z).*", text, re.MULTILINE))
