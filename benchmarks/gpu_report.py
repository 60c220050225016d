"""Get all that we want to know from half an hour on a GPU, as one short report. The method is in README.md.

It runs from a checkout, with fedsim installed or not, and needs no network.
"""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from gpu_parts.report import Report, Section, Setting
from gpu_parts.task import GENERATED, REHEARSAL_CUTS
from peers import measure
from peers import report as tables

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
_SET_UP_SECONDS = 120
_LAST_LINES = 12
_STAND_IN_NAME = re.compile("mock|stand-?in", re.IGNORECASE)


@dataclass(frozen=True)
class Attempt:
    """One go at one part."""

    folder: Path
    """Empty at first, and removed afterwards."""
    dataset: str
    seconds: float
    options: argparse.Namespace

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def markdown(self) -> Path:
        return self.folder / "section.md"

    def python(self, *words: object) -> str | None:
        """Run Python, and end all that it has started. Returns what went wrong, if anything did."""
        paths = [str(ROOT), str(HERE), os.environ.get("PYTHONPATH")]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
        try:
            measure.watch([sys.executable, *map(str, words)], env, self.log, self.seconds)
        except measure.Failed as failure:
            return str(failure)
        return None


@dataclass(frozen=True)
class Result:
    text: str
    failure: str | None


def run_module(name: str, attempt: Attempt) -> Result:
    size = ["--rehearse"] if attempt.options.rehearse else []
    failure = attempt.python("-m", f"gpu_parts.{name}", attempt.markdown, attempt.dataset, *size)
    text = read(attempt.markdown)
    if failure:
        text += "\n" + quote(read(attempt.log).splitlines()[-_LAST_LINES:])
    return Result(text, failure)


def run_doctor(attempt: Attempt) -> Result:
    failure = attempt.python("-m", "fedsim", "doctor")
    return Result(quote(read(attempt.log).splitlines()), failure)


def run_tests(attempt: Attempt) -> Result:
    words = ["-m", "pytest", ROOT / "tests", "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    words += ["--basetemp", attempt.folder / "tests", "--continue-on-collection-errors"]
    if attempt.options.rehearse:
        words += ["-k", "test_the_doctor_passes_working_gpus"]
    elif is_installed("pytest-xdist"):
        # Most of a test's time is a process's start-up, which leaves the GPU idle.
        words += ["-n", 4]
    failure = attempt.python(*words)
    # With -v each result is a line at once, so a timeout still shows how far the tests got.
    lines = read(attempt.log).splitlines()
    passed = sum(" PASSED " in line for line in lines)
    summary = [line[:200] for line in lines if line.startswith(("FAILED", "ERROR", "SKIPPED"))]
    so_far = [line[:200] for line in lines if " FAILED " in line or " ERROR " in line]
    return Result(f"{passed} passed.\n\n" + quote((summary or so_far) + lines[-1:]), failure)


def run_beside_peers(workload: str, attempt: Attempt) -> Result:
    out = attempt.folder / "runs"
    words = ["--workloads", workload, "--device", "cuda", "--dataset", attempt.dataset, "--out", out]
    words += ["--repeats", attempt.options.repeats, "--peer-python", attempt.options.peer_python]
    # No one contender may take the others' time.
    words += ["--timeout", max(1, round(attempt.seconds / 2))]
    if attempt.options.rehearse:
        words += ["--rounds", 2, "--precisions", "auto", "--peer-precisions", "auto"]
        words += [f"--{key.replace('_', '-')}={value}" for key, value in REHEARSAL_CUTS[workload].items()]
    failure = attempt.python(HERE / "side_by_side.py", *words)
    lines = read(attempt.log).splitlines()
    # This file is rewritten after each run, and so outlasts a timeout.
    results = read(out / "results.json")
    blocks = [tables.table(json.loads(results)["runs"]) if results else quote(lines[-_LAST_LINES:])]
    blocks.append("\n".join(f"- {line}" for line in lines if "skipping" in line))
    with attempt.log.open("a", encoding="utf-8") as log:
        for path in sorted(out.glob("*")):
            print(f"--- {path.name}", read(path), sep="\n", file=log)
    return Result("\n\n".join(blocks).replace(f"{out}{os.sep}", "log.txt, under "), failure)


@dataclass(frozen=True)
class Part:
    title: str
    seconds: int
    run: Callable[[Attempt], Result]


# In goes of four, two, two and three, each go fits in ten minutes, even if every part hangs.
PARTS = {
    "convolutions": Part("Ways of batching convolutions", 200, partial(run_module, "convolutions")),
    "doctor": Part("fedsim doctor", 110, run_doctor),
    "defaults": Part("The default runs", 110, partial(run_module, "defaults")),
    "profile": Part("A profile of a step", 140, partial(run_module, "steps")),
    "tests": Part("The GPU tests", 340, run_tests),
    "resnet": Part("resnet beside the peers", 220, partial(run_beside_peers, "resnet")),
    "silo": Part("silo beside the peers", 320, partial(run_beside_peers, "silo")),
    "device": Part("device beside the peers", 240, partial(run_beside_peers, "device")),
    "gpt": Part("gpt beside the peers", 180, partial(run_beside_peers, "gpt")),
    "lora": Part("lora beside the peers", 240, partial(run_beside_peers, "lora")),
    "lstm": Part("lstm beside the peers", 160, partial(run_beside_peers, "lstm")),
}


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def quote(lines: list[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))


def missing_dependencies() -> list[str]:
    project = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]
    names = [re.split(r"[^\w.-]", requirement)[0] for requirement in project["dependencies"]]
    return [name for name in names if not is_installed(name)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all, in this order)")
    add("--out", type=Path, default=Path("runs/gpu-report"), help="the folder (default: runs/gpu-report)")
    add("--dataset", choices=["generated", "cifar10"], default="generated", help="default: generated")
    add("--rehearse", action="store_true", help="go through every part with tiny workloads")
    add("--limit", type=float, metavar="SECONDS", help="for each part (default: its own, 110 to 340)")
    add("--repeats", type=int, default=1, help="of each run beside the peers (default: 1)")
    add("--peer-python", default=sys.executable, help="the interpreter that has the peers (default: this)")
    options = parser.parse_args()
    for name in options.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name!r}; choose from {', '.join(PARTS)}")
    if options.repeats < 1 or (options.limit is not None and options.limit <= 0):
        parser.error("--repeats and --limit must be above 0")
    if options.rehearse and options.dataset != "generated":
        parser.error("--rehearse makes its own tiny data; leave out --dataset")
    missing = missing_dependencies()
    if missing:
        parser.error(f"fedsim needs {', '.join(missing)}, which this Python lacks")
    return options


def build_experiment(attempt: Attempt) -> Setting:
    """Describe the machine and make the data."""
    result = run_module("machine", attempt)
    if result.failure:
        sys.exit(f"Cannot start ({result.failure}); `fedsim doctor` may say why.\n{result.text}")
    data = "CIFAR-10" if attempt.options.dataset == "cifar10" else "generated images"
    description = f"{result.text.strip()}; {os.cpu_count()} cores; {data}; {time.strftime('%Y-%m-%d')}."
    return Setting(description, bool(_STAND_IN_NAME.search(result.text)), attempt.options.rehearse)


def main() -> int:
    options = parse()
    failures = 0
    with tempfile.TemporaryDirectory(prefix="gpu-") as name:
        scratch = Path(name)
        dataset = str(scratch / GENERATED) if options.dataset == "generated" else options.dataset
        setting = build_experiment(Attempt(scratch, dataset, _SET_UP_SECONDS, options))
        options.out.mkdir(parents=True, exist_ok=True)
        report = Report(options.out, {name: part.title for name, part in PARTS.items()})
        for name in dict.fromkeys(options.parts or PARTS):
            part = PARTS[name]
            attempt = Attempt(scratch / name, dataset, options.limit or part.seconds, options)
            attempt.folder.mkdir()
            start = time.monotonic()
            result = part.run(attempt)
            seconds = time.monotonic() - start
            outcome = f"FAILED ({result.failure})" if result.failure else f"done in {seconds:.0f} s"
            report.put(name, Section(setting, outcome, result.text))
            with (options.out / "log.txt").open("a", encoding="utf-8") as log:
                print(f"===== {name}: {outcome}", read(attempt.log), sep="\n", file=log)
            print(f"{name}: {outcome}", flush=True)
            if result.failure:
                failures += 1
    print(f"The report is {report.path}")
    return 1 if failures else 0


if __name__ == "__main__":
    # A scheduler's SIGTERM, like Ctrl-C, then ends the running part's processes too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
