"""The machinery of ``make gpu``, on the CPU."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch

import qualify_gpu
from qualify_gpu import ROOT, Outcome


def test_without_a_gpu_it_says_so_in_a_line(tmp_path):
    done = subprocess.run(
        ["make", "--no-print-directory", "gpu", f"PYTHON={sys.executable}", f"OUT={tmp_path}/out"],
        cwd=ROOT,
        # `make test` would hand down its own flags.
        env=os.environ | dict.fromkeys(("CUDA_VISIBLE_DEVICES", "MAKEFLAGS", "ARGS"), ""),
        capture_output=True,
        text=True,
    )
    (line,) = (done.stdout + done.stderr).splitlines()
    assert (done.returncode, line.startswith("No GPU to qualify: ")) == (0, True)
    assert not list(tmp_path.iterdir())


def test_it_names_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(qualify_gpu, "NEEDED", ("torch", "not_a_package"))
    assert qualify_gpu.main([]) == 2
    assert "lacks not_a_package." in capsys.readouterr().err
    with pytest.raises(SystemExit):
        qualify_gpu.main(["kernal"])
    assert "choose from tests, " in capsys.readouterr().err


def test_it_goes_on_past_a_crash_and_keeps_the_parts_of_earlier_runs(tmp_path, monkeypatch):
    (tmp_path / "test_crash.py").write_text("import os\ndef test_it(): os.abort()")
    monkeypatch.setitem(qualify_gpu.TESTS, "tests", [str(tmp_path / "test_crash.py"), "-n0"])
    flags = ["--device=cpu", f"--out={tmp_path}"]
    assert qualify_gpu.main(["tests", "reversible", *flags]) == 1
    monkeypatch.setattr(qualify_gpu, "run_part", lambda *_: Outcome("skipped: needs 30 GiB"))
    assert qualify_gpu.main(["llama-8b", *flags]) == 0
    report = (tmp_path / "report.md").read_text()
    for line in ("| tests | failed", "| reversible | passed", "| fold | not run", "8b | skipped"):
        assert line in report
    assert f"| torch | {torch.__version__} |" in report
    assert "| reversible | 2 | within 1.1x of checkpointing's time |" in report
    assert "test_crash.py" in report
    assert f"{ROOT}{os.sep}" not in report
    assert "| reversible | not run" in qualify_gpu.report({"device": "another"}, tmp_path)


@pytest.mark.parametrize("on_interrupt", ["signal.default_int_handler", "signal.SIG_IGN"])
def test_a_part_that_hangs_is_stopped_with_its_children(monkeypatch, on_interrupt):
    monkeypatch.setattr(qualify_gpu, "LIMIT_SECONDS", 1.5)
    monkeypatch.setattr(qualify_gpu, "STOPPING_SECONDS", 0.5)
    program = (
        f"import os, signal, time; signal.signal(signal.SIGINT, {on_interrupt})\n"
        "os.fork() or print('so far'); time.sleep(600); print('too late')"
    )
    start = time.monotonic()
    outcome = qualify_gpu.run(["-c", program])
    assert (outcome.status, outcome.log.splitlines()[0]) == ("out of time", "so far")
    assert time.monotonic() - start < 300  # A child that lived on would hold the pipe.


def row(contender, seconds, status="ok"):
    timing = {"median": seconds}
    return {"parameters": {"n": 8}, "contender": contender, "status": status, "seconds": timing}


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        (row("tapeless", 1.0), ("0.25", "yes")),
        (row("tapeless", 2.0), ("0.5", "no")),
        (row("tapeless", 1.0, "mismatch"), ("", "not measured")),
    ],
)
def test_a_target_is_met_only_by_a_right_result_in_time(ours, verdict):
    (found,) = qualify_gpu.verdicts("butterfly", [row("compiled", 4.0), ours])
    assert found[-2:] == verdict


def test_figures_from_the_cpu_do_not_pass_for_a_gpus(tmp_path, monkeypatch):
    def fall_back(arguments):
        document = {"rows": [row("tapeless", 1.0)], "environment": {"device_error": "it broke"}}
        (tmp_path / "rows.json").write_text(json.dumps(document))
        return Outcome("passed")

    monkeypatch.setattr(qualify_gpu, "run", fall_back)
    assert qualify_gpu.run_part("fold", "cuda", tmp_path) == Outcome("failed: it broke")


@pytest.mark.parametrize(
    "part",
    ["llama-1b", *(pytest.param(p, marks=pytest.mark.slow) for p in ("butterfly", "tdp", "fold"))],
)
def test_a_benchmark_has_the_peer_of_its_target(tmp_path, part):
    pytest.importorskip("peft")
    outcome = qualify_gpu.run_part(part, "cpu", tmp_path)
    assert outcome.status == "passed", outcome.log
    found = [each[-1] for each in qualify_gpu.verdicts(part, outcome.rows)]
    assert found
    assert set(found) <= {"yes", "no"}
    errors = [each["metrics"].get("gradient_error") or 0 for each in outcome.rows]
    assert max(errors) < 0.05
