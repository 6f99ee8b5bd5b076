"""Try tapeless on this machine's GPU, and write one report. ``make gpu`` runs this.

It uses the Python that runs it and the source in this checkout, and installs and downloads nothing.
Each part has a process of its own, so that a crash or a hang costs that part alone.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# With the time that a part gets to stop, this is under eight minutes.
LIMIT_SECONDS, STOPPING_SECONDS = 450.0, 20.0
NEEDED = ("torch", "numpy", "psutil", "rich", "matplotlib", "safetensors", "filelock")
LOG_LINES = 300
PROBE = """
import json, torch
from importlib.metadata import distributions
from tapeless.backends import environment
device = torch.device({device!r})
facts = {{"failure": environment.device_failure(device)}}
if not facts["failure"]:
    facts = environment.describe() | {{"device": environment.device_name(device) or str(device)}}
    facts |= {{"memory": f"{{environment.total_bytes(device) / 2**30:.0f}} GiB"}}
    facts |= {{"cuda": torch.version.cuda or torch.version.hip}}
    found = {{each.metadata["Name"]: each.version for each in distributions()}}
    facts |= {{name: found.get(name) for name in ("triton", "transformers", "peft")}}
print(json.dumps(facts))
"""


class Target(NamedTuple):
    """Our time over the peer's should be at most ``ratio``."""

    words: str
    peer: str
    ratio: float


LLAMA = Target("within 1.1x of checkpointing's time", "checkpointing", 1.1)
BENCHMARKS = {
    "butterfly": Target("3x as fast as the compiled stage loop", "compiled", 1 / 3),
    "tdp": Target("80% of the memory's bandwidth", "copy limit", 1 / 0.8),
    "fold": Target("20x as fast as eager torch", "eager", 1 / 20),
    "reversible": LLAMA._replace(peer="checkpoint"),
    "llama-1b": LLAMA,
    "llama-8b": LLAMA,
}
# The second has the operators' own suites, whose launches are relayed to the GPU.
TESTS = {"tests": ["tests/gpu"], "operators": ["tests/ops", "-k", "triton", "-m", "not slow"]}
PARTS = [*TESTS, *BENCHMARKS]


@dataclass
class Outcome:
    status: str
    seconds: float = 0.0
    log: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device", default="cuda", help="cpu tries all this on tiny sizes")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", metavar="FOLDER")
    options = parser.parse_args(arguments)
    if unknown := [each for each in options.parts if each not in PARTS]:
        parser.error(f"{unknown[0]} is no part; choose from {', '.join(PARTS)}")
    if sys.version_info < (3, 11):  # noqa: UP036
        return refuse("tapeless needs Python 3.11 or later: make gpu PYTHON=python3.11")
    if lacking := missing(NEEDED):
        return refuse(f"{sys.executable} lacks {lacking}. Run pip install '.[dev]' there.")
    probe = run(["-c", PROBE.format(device=options.device)])
    if probe.status != "passed":
        return refuse(f"tapeless does not start: {probe.log.strip().rpartition(os.linesep)[2]}")
    facts = next(json.loads(line) for line in probe.log.splitlines() if line.startswith("{"))
    if "failure" in facts:
        print(f"No GPU to qualify: {facts['failure'].rstrip('.')}.")
        return 0

    folder, parts = options.out.resolve(), options.parts or PARTS
    folder.mkdir(parents=True, exist_ok=True)
    has_failed = False
    for part in parts:
        print(f"{part}: ", end="", flush=True)
        outcome = run_part(part, options.device, folder)
        print(f"{outcome.status} ({outcome.seconds:.0f} s)")
        has_failed |= not outcome.status.startswith(("passed", "skipped"))
        (folder / f"{part}.json").write_text(json.dumps({"facts": facts} | asdict(outcome)))
        (folder / "report.md").write_text(report(facts, folder), encoding="utf-8")
        if outcome.status == "interrupted":
            break
    print(f"The report is {folder / 'report.md'}.")
    return int(has_failed)


def refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 2


def missing(packages: Sequence[str]) -> str:
    return ", ".join(each for each in packages if importlib.util.find_spec(each) is None)


def run_part(part: str, device: str, folder: Path) -> Outcome:
    if part in TESTS:
        if lacking := missing(("pytest", "hypothesis", "scipy")):
            return Outcome(f"skipped: needs {lacking}")
        # Most of their time goes to compiling kernels, on the host.
        workers = [] if missing(["xdist"]) else ["-n", str(min(os.cpu_count() or 1, 8))]
        flags = ["-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", *workers]
        return run(["-m", "pytest", *TESTS[part], *flags], OMP_NUM_THREADS="1")
    results = folder / "rows.json"
    results.unlink(missing_ok=True)
    flags = ["--only", part, "--device", device, "--json", str(results)]
    outcome = run(["-m", "tapeless", "bench", "gpu", *flags])
    if results.exists():
        document = json.loads(results.read_text())
        results.unlink()
        outcome.rows = document["rows"]
        if error := document["environment"]["device_error"]:
            # The benchmark has gone on with the CPU, whose figures are not wanted here.
            outcome.status, outcome.rows = f"failed: {error}", []
        elif all(row["status"] == "skipped" for row in outcome.rows):
            outcome.status = f"skipped: {outcome.rows[0]['note']}"
    return outcome


def run(arguments: Sequence[str], **variables: str) -> Outcome:
    path = os.pathsep.join(filter(None, (str(ROOT / "src"), os.environ.get("PYTHONPATH"))))
    variables |= {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    start, status = time.monotonic(), None
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | variables | {"COLUMNS": "140"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            log = process.communicate(timeout=LIMIT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            status, log = "out of time", stop(process)
        except KeyboardInterrupt:
            status, log = "interrupted", stop(process)
    if status is None:
        status = f"failed: exit status {process.returncode}" if process.returncode else "passed"
    # The report is for sending, so it names none of the user's folders.
    for folder, name in ((ROOT, "."), (sys.prefix, "PYTHON"), (Path.home(), "~")):
        log = log.replace(f"{folder}{os.sep}", f"{name}{os.sep}")
    return Outcome(status, time.monotonic() - start, log)


def stop(process: "subprocess.Popen[str]") -> str:
    """An interrupt lets pytest and the benchmarks give the results that they have."""
    if sys.platform != "win32":
        os.killpg(process.pid, signal.SIGINT)
        try:
            return process.communicate(timeout=STOPPING_SECONDS)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    return process.communicate()[0]


def report(facts: dict[str, Any], folder: Path) -> str:
    """Of each part's latest run on this same set-up, so parts can be run one at a time."""
    outcomes = dict.fromkeys(PARTS, Outcome("not run"))
    for part in PARTS:
        if (file := folder / f"{part}.json").exists():
            stored = json.loads(file.read_text())
            if stored.pop("facts") == facts:
                outcomes[part] = Outcome(**stored)
    lines = [f"# tapeless on {facts['device']}", "", *table(("", ""), list(facts.items()))]
    parts = [(name, each.status, f"{each.seconds:.0f}") for name, each in outcomes.items()]
    lines += ["## Parts", "", *table(("Part", "Outcome", "Seconds"), parts)]
    targets = [row for part in BENCHMARKS for row in verdicts(part, outcomes[part].rows)]
    header = ("Part", "Case", "Target", "Our time over the peer's", "Met")
    lines += ["## Targets", "", *table(header, targets)] if targets else []
    for name, outcome in outcomes.items():
        if log := outcome.log.rstrip().splitlines()[-LOG_LINES:]:
            lines += [f"## {name}", "", "```text", *log, "```", ""]
    return "\n".join(lines)


def verdicts(part: str, rows: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    target, cases = BENCHMARKS[part], dict[str, dict[str, float]]()
    for row in rows:
        times = cases.setdefault(", ".join(map(str, row["parameters"].values())), {})
        if row["status"] == "ok" and row["seconds"]:
            times[row["contender"]] = row["seconds"]["median"]
    for case, times in cases.items():
        if not {"tapeless", target.peer} <= times.keys():
            yield part, case, target.words, "", "not measured"
            continue
        ratio = times["tapeless"] / times[target.peer]
        yield part, case, target.words, f"{ratio:.3g}", "yes" if ratio <= target.ratio else "no"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = (header, ["---"] * len(header), *rows)
    return [*(f"| {' | '.join(map(str, row))} |" for row in cells), ""]


if __name__ == "__main__":
    sys.exit(main())
