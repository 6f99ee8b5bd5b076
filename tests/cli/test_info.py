import torch

import tapeless
from tapeless.backends import library
from tapeless.cli import main


def info(capsys):
    assert main(["info"]) == 0
    return {line[:20].strip(): line[20:] for line in capsys.readouterr().out.splitlines()}


def test_names_the_versions_and_the_instruction_set(needs_native, capsys):
    rows = info(capsys)
    assert (rows["tapeless"], rows["torch"]) == (tapeless.__version__, torch.__version__)
    assert rows["native back end"] == "available"
    assert rows["instruction set"] == library.load().instruction_set


def test_says_when_there_is_no_native_library(monkeypatch, capsys):
    monkeypatch.setattr(library, "load", lambda: library.Unavailable("it was not built"))
    rows = info(capsys)
    assert rows["native back end"] == "unavailable: it was not built"
    assert rows["used on the CPU"] == "reference"


def test_no_command_shows_the_help(capsys):
    assert main([]) == 0
    assert "train" in capsys.readouterr().out
