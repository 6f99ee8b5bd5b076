import codecs
import gzip
import random
from pathlib import Path

import pytest

from tapeless.errors import CommandError
from tapeless.training import text
from tapeless.training.text import read_texts

CLEAN = "Café “naïve” 😀\n\tsecond line 日本\n\nlast line\n"


@pytest.fixture
def read(tmp_path):
    def read(*contents, encoding=None):
        paths = [tmp_path / f"{index}.txt" for index in range(len(contents))]
        for path, data in zip(paths, contents, strict=True):
            path.write_bytes(data)
        return read_texts(paths, encoding)

    return read


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
    ],
)
@pytest.mark.parametrize("copies", [1, 3001])
def test_every_saved_form_reads_as_clean_utf8(read, mark, encoding, line_end, copies):
    data = mark + (CLEAN * copies).replace("\n", line_end).encode(encoding)
    assert read(data) == CLEAN.encode() * copies


def test_files_are_joined_on_line_boundaries(read):
    assert read(b"one", "two\r\n".encode("utf-16"), b"three") == b"one\ntwo\nthree"


def test_another_encoding_names_the_line_and_a_remedy_that_works(read):
    data = "one\ncafé\n".encode("cp1252")
    with pytest.raises(CommandError, match=r"0xe9 on line 2.*--encoding cp1252"):
        read(data)
    assert read(data, encoding="cp1252") == "one\ncafé\n".encode()


@pytest.mark.parametrize("name", ["klingon", "hex"])
def test_an_unknown_encoding(read, name):
    with pytest.raises(CommandError, match=f"Unknown encoding '{name}'"):
        read(b"text", encoding=name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (codecs.BOM_UTF8, "empty"),
        (b" \r\n\n", "empty"),
        (bytes(5000), "binary"),
        (random.Random(0).randbytes(5000), "binary"),
        (gzip.compress(CLEAN.encode() * 100, mtime=0), "binary"),
        (b"text " * 20_000 + b"\n\0", "binary: it has a NUL byte on line 2"),
        (CLEAN.encode("utf-16")[:-1], "not valid UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused(read, data, message):
    with pytest.raises(CommandError, match=rf"0\.txt .*{message}"):
        read(data)


def test_the_size_limit_is_checked_before_reading(tmp_path, monkeypatch):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(text.SIZE_LIMIT + 1)
    monkeypatch.delattr(text, "_read_text")
    with pytest.raises(CommandError, match="limit of 1 GiB"):
        read_texts([tmp_path / "huge.txt"])


@pytest.mark.skipif(not Path("/dev/zero").exists(), reason="needs /dev/zero")
def test_an_endless_device_is_refused():
    with pytest.raises(CommandError, match="binary"):
        read_texts([Path("/dev/zero")])
