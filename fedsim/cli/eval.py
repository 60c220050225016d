"""`fedsim eval`."""

import json
from pathlib import Path
from shlex import quote

from fedsim.cli.parser import read_options, wants_help
from fedsim.errors import BadInput, require
from fedsim.runs.scores import Score, words
from fedsim.trained.run import Run

_USAGE = """usage: fedsim eval RUN [FLAGS]

Score a finished run's model on its test set, or on other data. That data is
prepared as the run's was, and its classes are matched by name.

  --dataset DATA       As for `fedsim run`. Without a test set, all is scored.
  --test-file FILE     A table, text or .npz file, all of which is scored.
  --label COLUMN       If it has another name than in the run.
  --text-column NAME   Likewise.
  --test-samples N     Score at most this many samples.
  --data-dir DIR       Where the built-in data sets are.
  --client NAME        Score this client's own model, not the global one. Give
                       its name in the table, or else its number from 0.
  --swa                Score the running average of --swa-start.
  --model FILE:NAME    The model's code, if it has moved or was edited.
  --task FILE:NAME     The task's code, likewise.
  --device DEVICE      auto, cpu or cuda (auto).
  --json               Print the scores as JSON, with all their digits."""
_TEXTS = ("dataset", "test_file", "label", "text_column", "data_dir", "model", "task", "device", "client")
_KINDS = dict.fromkeys(_TEXTS, str) | {"test_samples": int, "swa": bool, "json": bool}


def main(argv: list[str]) -> int:
    if wants_help(argv):
        print(_USAGE)
        return 0
    paths, values = read_options(argv, _KINDS)
    require(len(paths) == 1, "name one run's folder, as in: fedsim eval runs/NAME --test-file new.csv")
    as_json = values.pop("json", False)
    _refuse_several_runs(Path(paths[0]))
    run = Run(paths[0])
    scoring = run.scoring
    scores = run.evaluate(**values)
    if as_json:
        print(json.dumps(scores))
        return 0
    source = values.get("test_file") or values.get("dataset") or "its test set"
    whose = f", client {values['client']}'s model," if "client" in values else ""
    print(f"{paths[0]}{whose} on {scores.pop('samples'):,} samples of {source}")
    width = max(len(words(Score.of(column).name)) for column in scores)
    for column in sorted(scores, key=lambda column: column != f"test_{scoring.goal}"):
        value = "undefined" if scores[column] is None else scoring.text(column, scores[column])
        print(f"  {words(Score.of(column).name):<{width}}  {value}")
    return 0


def _refuse_several_runs(folder: Path) -> None:
    inside = sorted(file.parent for file in folder.glob("*/run.json"))
    if inside and not (folder / "run.json").exists():
        raise BadInput(f"{folder} is a folder of runs; name one, as in: fedsim eval {quote(str(inside[0]))}")
