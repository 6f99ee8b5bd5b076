"""The examples run, on a tiny model made here."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def fine_tune(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=3, n_embd=12, n_layer=1, n_head=2)
    config.initializer_range = 0.3
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    def run(text):
        (tmp_path / "text").write_bytes(text)
        flags = ["--model", str(tmp_path), "--steps", "20"]
        monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "text"), *flags])
        runpy.run_path(str(EXAMPLES / "orthogonal_finetuning.py"), run_name="__main__")

    return run


def test_both_methods_lower_the_held_out_loss(fine_tune, capsys):
    fine_tune(b"a b c " * 500)
    rows = capsys.readouterr().out.splitlines()[1:]
    pretrained, butterfly, lora = (float(row.split()[-1]) for row in rows)
    assert max(butterfly, lora) < pretrained - 0.05


@pytest.mark.parametrize(("text", "message"), [(b"a b", "has 2 tokens"), (b"\xff\xfe", "as UTF-8")])
def test_unusable_text_is_refused(fine_tune, capsys, text, message):
    with pytest.raises(SystemExit):
        fine_tune(text)
    assert message in capsys.readouterr().err
