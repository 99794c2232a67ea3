"""Decodes a byte stream to text in one pass, so that pipes and large files stream."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from typing import IO

from zen_cot.data.readers.records import ROW_SIZE_ERROR, exceeds_row_limit
from zen_cot.errors import InputError

_BLOCK_BYTES = 1 << 20
_NON_ASCII_LINE = re.compile(rb"[\x80-\xff][^\r\n]*[\r\n]?")
# What Windows and Excel write. With more candidates, short files are detected less reliably.
_ENCODINGS = ("utf-16", "cp1252", "cp1250", "cp1251", "gb18030", "cp932", "cp949", "big5")


def decode_blocks(file: IO[bytes], name: str) -> Iterator[str]:
    """Yields the text in blocks. The first block that is not ASCII determines the encoding."""
    encoding, line_number = "ascii", 1
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        while block := file.read(_BLOCK_BYTES):
            if encoding == "ascii" and not block.isascii():
                encoding = _detect_encoding(block)
                decoder = codecs.getincrementaldecoder(encoding)()
            text = decoder.decode(block)
            line_number += text.count("\n")
            yield text
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line_number += error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{name}, line {line_number}: not {error.encoding.upper()}; save the file as UTF-8"
        ) from error


def split_lines(blocks: Iterable[str], name: str) -> Iterator[tuple[int, str]]:
    """Yields each line's number and its text, with the line ending and without a BOM."""
    line_number, last_line = 1, ""
    for block in filter(None, blocks):
        lines = io.StringIO(last_line + block, newline="").readlines()
        for index, line in enumerate(lines):
            if exceeds_row_limit(line):
                raise InputError(f"{name}, line {line_number + index}: {ROW_SIZE_ERROR}")
        last_line = lines.pop()  # It may continue in the next block.
        yield from enumerate((line.removeprefix("\ufeff") for line in lines), line_number)
        line_number += len(lines)
    if last_line:
        yield line_number, last_line.removeprefix("\ufeff")


def _detect_encoding(block: bytes) -> str:
    """Valid UTF-8 is never passed to the detector, which would obey a `charset=` in the text."""
    # One line decides, so that a damaged UTF-8 file is an error, not read in another encoding.
    line = next(_NON_ASCII_LINE.finditer(block))[0]
    try:
        codecs.getincrementaldecoder("utf-8")().decode(line, final=len(block) < _BLOCK_BYTES)
    except UnicodeDecodeError:
        import chardet  # Slow to import.

        detected = chardet.detect(block, max_bytes=len(block), include_encodings=_ENCODINGS)
        return detected["encoding"] or "utf-8"
    return "utf-8"
