"""The docs' examples run, and their lists are complete."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest

import tapeless
from tapeless.backends import library
from tapeless.training.settings import Settings, flag

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "tests/cli/stored/format-1", tmp_path / "runs/book")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page)), {})
    printed = capsys.readouterr().out
    assert "FAILED" not in printed
    # The reference back end has temporaries of its own.
    if page.name == "out-of-memory.md" and isinstance(library.load(), library.Library):
        tables = re.findall(r"```text\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        assert [table in printed for table in tables] == [True] * 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    packages = ("nn", "equilibrium", "models", "ops", "transforms")
    names = [name for name in tapeless.__all__ if name not in packages]
    names += [f"{each}.{name}" for each in packages for name in getattr(tapeless, each).__all__]
    assert [name for name in names if f"`{name}" not in reference] == []


def test_the_flags_defaults_are_as_documented():
    page = (ROOT / "docs/train.md").read_text(encoding="utf-8").replace("`", "")
    for field in dataclasses.fields(Settings):
        assert f"| {flag(field.name)} | {field.default} |" in page
