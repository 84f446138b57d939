"""Text files, in the encodings that editors and spreadsheets save them in."""

from __future__ import annotations

from pathlib import Path

from graphtap.errors import InputError
from graphtap.formats.files import head

# A file proves these by its byte-order mark, or by being valid.
_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16")
_ENCODINGS = (*_CERTAIN, "utf-16-le", "utf-16-be", "cp1252")


def read_text(path: Path) -> tuple[str, list[str]]:
    """A file's text with `\\n` line ends, and a note if its encoding was a guess."""
    import chardet

    if head(path, InputError).startswith((b"PK\x03", b"\xd0\xcf\x11", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    content = path.read_bytes()
    found = chardet.detect(content, max_bytes=len(content), include_encodings=_ENCODINGS)
    encoding = found["encoding"] or "utf-8"
    try:
        text = path.read_text(encoding)
    except UnicodeError as cause:
        raise InputError(f"{path} is not valid text ({cause}). Save it as UTF-8.") from cause
    guessed = encoding.lower() not in _CERTAIN
    return text, [f"{path} is not UTF-8, so it was read as {encoding}."] if guessed else []
