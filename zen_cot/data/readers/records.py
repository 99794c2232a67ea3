"""What every reader yields, and the size limit that every reader enforces."""

from typing import Any, NamedTuple

MAX_ROW_BYTES = 1 << 24
ROW_SIZE_ERROR = f"a row is longer than {MAX_ROW_BYTES >> 20} MiB"


class FileRecord(NamedTuple):
    fields: Any
    file: str
    position: str  # Such as "line 3", for error messages.


def exceeds_row_limit(text: str) -> bool:
    """A character takes at most 4 bytes, so shorter text need not be encoded."""
    return len(text) > MAX_ROW_BYTES // 4 and len(text.encode()) > MAX_ROW_BYTES
