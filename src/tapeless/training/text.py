"""Reading text files as clean UTF-8, however they were saved."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from tapeless.errors import CommandError

SIZE_LIMIT = 2**30

_HEAD_BYTES = 64 * 1024
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
# All control characters but white space, backspace and escape, which real text has.
_CONTROL = re.compile("[\x00-\x07\x0e-\x1a\x1c-\x1f]")
_BINARY_CONTROL_SHARE = 0.02


def default_text() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise CommandError("This Python has no pydoc_data; name a text file to train on.") from None
    return "\n".join(topics.values()).encode()


def read_texts(paths: Sequence[Path], encoding: str | None = None) -> bytes:
    """The files in order, as UTF-8 with LF line ends, each starting on a line of its own."""
    texts: list[bytes] = []
    try:
        _refuse_beyond_limit(sum(path.stat().st_size for path in paths))
        for path in paths:
            if texts and not texts[-1].endswith(b"\n"):
                texts.append(b"\n")
            texts.append(_read_text(path, encoding, already_read=sum(map(len, texts))))
    except OSError as error:
        raise CommandError(
            f"Cannot read {error.filename}: {error.strerror}. Name a readable text file."
        ) from None
    return b"".join(texts)


def _read_text(path: Path, encoding: str | None, already_read: int) -> bytes:
    with path.open("rb") as file:
        data = bytearray(file.read(_HEAD_BYTES))
        encoding = _choose_encoding(bytes(data), encoding)
        _refuse_binary(path, data.decode(encoding, errors="replace"))
        # A pipe has no size to ask for beforehand.
        while chunk := file.read(16 * 2**20):
            data += chunk
            _refuse_beyond_limit(already_read + len(data))
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise CommandError(
            f"{path} is not valid {encoding.upper()} (byte {data[error.start]:#04x} on line "
            f"{line}). Save it as UTF-8, or name its encoding, as in --encoding cp1252."
        ) from None
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise CommandError(f"{path} is empty. Name a file with text in it.")
    _refuse_nul(path, text)
    return text.encode()


def _choose_encoding(head: bytes, named: str | None) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if named is not None:
        try:
            b"text".decode(named, errors="replace")
        except (LookupError, ValueError):
            raise CommandError(f"Unknown encoding {named!r}; try cp1252 or latin-1.") from None
        return named
    # Unmarked UTF-16 has a zero byte beside each ASCII character, always on the same side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(head) / 500):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _refuse_binary(path: Path, head: str) -> None:
    if len(_CONTROL.findall(head)) > _BINARY_CONTROL_SHARE * len(head):
        raise CommandError(
            f"{path} looks binary, not like text. Unpack it, or save it as plain UTF-8 text."
        )
    _refuse_nul(path, head)


def _refuse_nul(path: Path, text: str) -> None:
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise CommandError(
            f"{path} looks binary: it has a NUL byte on line {line}. Remove that, or save it as "
            "plain UTF-8 text."
        )


def _refuse_beyond_limit(size: int) -> None:
    if size > SIZE_LIMIT:
        raise CommandError(
            f"The text is over the limit of {SIZE_LIMIT / 2**30:g} GiB. Train on a part of it."
        )
