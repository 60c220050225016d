"""An experiment's task: the one that was asked for, or else the one that its data implies."""

import warnings
from dataclasses import fields

import numpy as np
import torch

import fedsim.tasks
from fedsim.adapter.forward import Forward
from fedsim.adapter.snapshot import undone
from fedsim.errors import BadInput, require
from fedsim.evaluation.samples import SampleTable, scoring_of
from fedsim.experiment.experiment import Experiment
from fedsim.needs import Needs
from fedsim.settings import tasks
from fedsim.tasks.batch import map_tensors, take
from fedsim.tasks.built_in import for_evaluation
from fedsim.tasks.classification import Classification
from fedsim.tasks.settings import BALANCED
from fedsim.tasks.task import Fields, Task
from fedsim.util import usercode
from fedsim.util.fields import flag


def build_task(experiment: Experiment, device: torch.device) -> Task:
    """Refuses the flags and algorithms that do not go with it."""
    settings = experiment.settings
    name = experiment.task_name
    if tasks.is_users(settings.data.task):
        kind = tasks.find(settings.data.task)[1]
    else:
        kind = getattr(fedsim.tasks, name.capitalize())
    given = {key: value for key, value in vars(settings.loss).items() if value is not None}
    for key in given.keys() - {field.name for field in fields(kind)}:
        raise BadInput(f"{flag(key)} means nothing to this run's task, {name}; leave it out")
    task = kind(**settings.task_values, **given).attach(experiment.dataset, device)
    require(
        isinstance(task, Classification) or not Needs.of(settings.algorithm).classes,
        f"{settings.label} needs one class for each sample, and this run's task is {name}; "
        "use another algorithm, or classification or a task that extends it",
    )
    require(
        not (settings.stages.dp_clip and getattr(task, "class_weights", None) == BALANCED),
        "balanced class weights would carry the data's class counts into the model without any noise; "
        "give --class-weights as numbers",
    )
    require(
        not (settings.stages.faulty and settings.stages.fault == "labels")
        or "y" in experiment.dataset.train.fields(),
        "--fault labels needs targets, and this data has none; use another fault",
    )
    scoring_of(task)
    return task


def adapt(forward: Forward, samples: Fields) -> None:
    """Try the model and the task on these samples, and leave the model as it was."""
    failure = f"the model fails on a batch of shape {[3, *samples['x'].shape[1:]]}"
    with usercode.user_errors(failure), undone(forward.module):
        forward.adapt(take(samples, slice(3)))
        _try_summary(forward, take(samples, slice(3)))
    forward.set_training(True)


@torch.no_grad()
def _try_summary(forward: Forward, samples: Fields) -> None:
    """Evaluate a few samples, so that a slip in `summarise` or `goal` does not wait for a round to end."""
    forward.set_training(False)
    places = np.arange(len(samples["x"]))
    table = SampleTable(for_evaluation(forward.task), len(places))
    table.add(places, map_tensors(lambda rows: rows[0], forward.output(samples)), samples)
    try:
        with warnings.catch_warnings(action="ignore"):
            table.scored([table.on_host()], len(places)).figures()
    except BadInput as error:
        # So few samples may lack a class, which is no fault of the task's.
        if not isinstance(error.__cause__, ValueError | ArithmeticError | IndexError):
            raise
