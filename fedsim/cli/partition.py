"""`fedsim partition`."""

from pathlib import Path

import numpy as np

from fedsim.cli import flags
from fedsim.cli.parser import read_flags
from fedsim.data.settings import DataSettings
from fedsim.experiment.experiment import build_experiment
from fedsim.launch.launch import scratch_folder
from fedsim.settings.run import resolve
from fedsim.util.fields import convert

_USAGE = """usage: fedsim partition [FLAGS]

Show the split that `fedsim run` would train on with the same flags or --config.

  --out FILE               The picture of clients by classes, PNG, PDF or SVG (partition.png)
  --clients N              Simulated clients (4)
  --seed N                 Decides the split (0)"""
_MOST_LINES = 20
_IN_PLACE_OF_CLASSES = {
    "regression": "ranges of the first target",
    "multilabel": "each sample's rarest label",
    "segmentation": "the rarest class in each mask",
    "language": "stretches of the text",
    "custom": "ranges of the first target",
}


def main(argv: list[str]) -> int:
    given = read_flags(argv)
    if given.keys() & {"h", "help"}:
        print(f"{_USAGE}\n{flags.describe(DataSettings)}")
        return 0
    picture = Path(convert("out", str, given.pop("out", "partition.png"))).expanduser()
    settings = resolve(given)
    from fedsim.comparisons.plots import figures  # matplotlib is slow to load, and --help does without it

    figures.check_suffix(picture)
    with scratch_folder() as scratch:
        experiment = build_experiment(settings, scratch)
    counts = experiment.class_counts
    sizes = experiment.plan.sizes
    print(
        f"{experiment.settings.data.partition}: {sizes.sum():,} samples over {len(sizes):,} clients; "
        f"smallest {sizes.min():,}, median {np.median(sizes):,.0f}, largest {sizes.max():,}"
    )
    if experiment.dataset.task in _IN_PLACE_OF_CLASSES and counts.shape[1] > 1:
        print(f"In place of classes, splits go by {_IN_PLACE_OF_CLASSES[experiment.dataset.task]}.")
    print("client  samples  classes  most common class")
    for client, row in enumerate(counts[:_MOST_LINES]):
        common = f"{experiment.dataset.group_names[row.argmax()]} ({row.max() / row.sum():.0%})"
        print(f"{client:>6}  {row.sum():>7,}  {np.count_nonzero(row):>7}  {common}")
    if len(counts) > _MOST_LINES:
        print(f"   ... and {len(counts) - _MOST_LINES:,} more")
    figures.draw_partition(counts, experiment.dataset.group_names, picture)
    print(f"The picture is {picture}")
    return 0
