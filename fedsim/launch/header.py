"""The lines with which a run says what it trains, on what, how, and where."""

import itertools
from pathlib import Path

from fedsim.data.in_memory import InMemory
from fedsim.experiment.experiment import Experiment
from fedsim.process import events
from fedsim.process.spec import WorkerSpec

GLUE = "\N{NO-BREAK SPACE}"
"""A space at which a line is not wrapped."""
_MOST_LISTED = 12
_MOST_INPUTS_LISTED = 40


def describe_run(spec: WorkerSpec, started: events.Started) -> list[str]:
    experiment = spec.experiment
    values = experiment.settings.flat()
    work = _count(values["tau"], "step") if "tau" in values else _count(values["local_epochs"], "local epoch")
    adapted = f" with LoRA of rank {values['lora']}" if "lora" in values else ""
    trained = "trained weights" if spec.preflight.model_facts.frozen_bytes else "weights"
    model = f"{_short_name(values['model'])}{adapted} ({spec.preflight.weights:,} {trained})"
    in_memory = isinstance(experiment.settings.data.dataset, InMemory)
    source = "data in memory" if in_memory else _short_name(values["dataset"])
    length = f"{_count(experiment.plan.rounds, 'round')} of {work}"
    lines = [
        *_placement(spec, started),
        f"{model} on {source}, {values['partition']}; {length.replace(' ', GLUE)}",
        f"  {_samples(experiment)}",
        *(f"  {line}" for line in _table(experiment)),
        f"  {_targets(experiment)}",
        f"  {_optimizer(experiment)}",
        f"  {_schedule(experiment)}",
    ]
    if "init" in values:
        lines.append(f"  starting from the weights of {values['init']}")
    if started.round:
        lines.append(f"  going on after round {started.round:,}")
    return lines


def _placement(spec: WorkerSpec, started: events.Started) -> list[str]:
    workers = started.workers
    # A lone worker forms no process group.
    backend = f" over {spec.preflight.placement.backend}" if len(workers) > 1 else ""
    lines = [
        f"{spec.experiment.settings.label}: {_count(spec.experiment.plan.clients, 'client')} "
        f"on {_count(len(workers), 'worker')}{backend}; "
        f"{started.engine} engine, {started.precision}"
    ]
    several_hosts = len({worker["host"] for worker in workers}) > 1
    for worker in workers:
        where = f"{worker['host']} {worker['device']}" if several_hosts else worker["device"]
        clients = "a share of each round's clients" if started.stateless else _name_clients(worker["clients"])
        lines.append(f"  worker {worker['rank']} on {where} (pid {worker['pid']}): {clients}")
    return lines


def _samples(experiment: Experiment) -> str:
    dataset = experiment.dataset
    validation = "" if dataset.val is None else f", {len(dataset.val):,} validation"
    shape = "x".join(map(str, dataset.input_shape))
    return (
        f"{len(dataset.train):,} training{validation} and {len(dataset.test):,} test samples of shape {shape}"
    )


def _table(experiment: Experiment) -> list[str]:
    """A table's inputs, so that one that gives the label away stands out, and which client is which."""
    inputs = [_shown(column["name"]) for column in experiment.dataset.preprocessing.get("columns", ())]
    clients = [f"{number}{GLUE}={GLUE}{_shown(name)}" for number, name in enumerate(experiment.client_names)]
    lines = []
    if inputs:
        lines.append(f"inputs: {_first(inputs, _MOST_INPUTS_LISTED)}")
    if clients:
        lines.append(f"clients: {_first(clients, _MOST_LISTED)}")
    return lines


def _targets(experiment: Experiment) -> str:
    dataset = experiment.dataset
    descriptions = {
        "multilabel": f"multilabel classification with {_count(dataset.outputs, 'label')}",
        "regression": f"regression on {_count(dataset.outputs, 'target')}",
        "language": f"next-token prediction with a vocabulary of {dataset.outputs:,}",
        "segmentation": f"segmentation into {dataset.outputs:,} classes",
        "custom": f"fields: {', '.join(dataset.train.fields())}",
    }
    return descriptions.get(dataset.task) or _classes(experiment)


def _classes(experiment: Experiment) -> str:
    """Each class with its number of training samples, so that a stray or an empty one stands out."""
    names = [_shown(str(name)) for name in experiment.dataset.class_names]
    sizes = experiment.class_counts.sum(axis=0)
    listed = [f"{name}{GLUE}({size:,})" for name, size in zip(names, sizes, strict=True)][:_MOST_LISTED]
    rest = sizes[_MOST_LISTED:]
    if len(rest):
        spread = f"{rest.min():,} each" if rest.min() == rest.max() else f"{rest.min():,} to {rest.max():,}"
        listed.append(f"and {len(rest):,} more ({spread})")
    return f"{len(names):,} classes: {', '.join(listed)}"


def _optimizer(experiment: Experiment) -> str:
    settings = experiment.settings
    optimizer = settings.optimizer
    parts = [optimizer.optimizer, f"lr {settings.rate.lr:g}"]
    if optimizer.optimizer == "adamw":
        parts.append(f"betas {optimizer.momentum:g} and {optimizer.beta2:g}")
    elif optimizer.momentum:
        kind = "Nesterov momentum" if optimizer.nesterov else "momentum"
        parts.append(f"{kind} {optimizer.momentum:g}")
    if optimizer.weight_decay:
        where = " on matrices" if optimizer.decay_vectors is False else ""
        parts.append(f"weight decay {optimizer.weight_decay:g}{where}")
    if optimizer.clip_grad:
        parts.append(f"gradients clipped at {optimizer.clip_grad:g}")
    parts.append(f"batch {settings.rounds.batch_size}")
    return ", ".join(part.replace(" ", GLUE) for part in parts)


def _schedule(experiment: Experiment) -> str:
    rate = experiment.settings.rate
    drops = [f"x{factor:g} at epoch {epoch:g}" for epoch, factor in rate.milestones()]
    parts = ["stepwise schedule", *drops] if drops else [f"{rate.schedule} schedule"]
    if rate.schedule == "cosine" and rate.min_lr:
        parts.append(f"down to {rate.min_lr:g}")
    if rate.warmup_epochs:
        parts.append(f"warm-up until epoch {rate.warmup_epochs:.3g}")
    if rate.scale_lr:
        parts.append("peak scaled by batch x clients / 128")
    return ", ".join(parts)


def _short_name(spec: str) -> str:
    """Without the folders of a file, or the module of a function from a script or a notebook."""
    return Path(spec).name.removeprefix("__main__:")


def _shown(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _first(names: list[str], most: int) -> str:
    rest = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _name_clients(clients: list[int]) -> str:
    """As in "clients 0-4, 7, 8", or only their number if they are scattered."""
    # Along a stretch of consecutive clients, the id less the position stays the same.
    stretches = itertools.groupby(enumerate(clients), lambda pair: pair[1] - pair[0])
    spans = []
    for _, pairs in stretches:
        ids = [str(client) for _, client in pairs]
        spans.append(f"{ids[0]}-{ids[-1]}" if len(ids) > 2 else ", ".join(ids))
    if not spans or len(spans) > _MOST_LISTED:
        return _count(len(clients), "client")
    noun = "client" if len(clients) == 1 else "clients"
    return f"{noun} {', '.join(spans)}"
