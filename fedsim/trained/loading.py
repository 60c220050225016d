"""Building a finished run's model again, from its folder."""

import sys
import textwrap
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np
import torch

import fedsim.tasks
from fedsim.adapter import frozen
from fedsim.adapter.devices import Redirect
from fedsim.adapter.forward import Forward
from fedsim.adapter.snapshot import undone
from fedsim.data.dataset import Dataset, Split
from fedsim.data.in_memory import InMemory
from fedsim.errors import BadInput, require
from fedsim.experiment.earlier import Description, description_of, stored_group
from fedsim.identity.code import read_code
from fedsim.models import catalog, weights
from fedsim.models.samples import Samples
from fedsim.models.settings import PretrainedSettings, SizeSettings
from fedsim.runs.folder import RunFolder
from fedsim.runs.run import Run
from fedsim.settings import tasks
from fedsim.settings.init import is_in_memory
from fedsim.state.layout import Layout
from fedsim.tasks.built_in import BuiltIn, for_evaluation
from fedsim.tasks.settings import LossSettings
from fedsim.tasks.task import Fields, Task
from fedsim.trained.model import TrainedModel
from fedsim.util import usercode
from fedsim.util.seeding import reseeded
from fedsim.worker.replicas import fingerprint

_CPU = torch.device("cpu")


class StoredRun:
    """A run's folder, together with the user's objects that its config only names."""

    def __init__(self, folder: RunFolder, original: Mapping[str, Any], replaced: Mapping[str, Any]) -> None:
        """`original` is what the run was started with in this process, and `replaced` what is given now."""
        self.folder = folder
        self.config = folder.read_config()
        self.info = folder.read_info()
        self._original = original
        self._replaced = replaced

    @cached_property
    def given_dataset(self) -> Any:
        """What is given now, as a name or a function; None if nothing is."""
        spec = self._replaced.get("dataset")
        is_named = spec is None or isinstance(spec, str) or callable(spec) or hasattr(spec, "__fspath__")
        return spec if is_named else InMemory(spec)

    @property
    def own_dataset(self) -> Any:
        return self._found("dataset")

    @cached_property
    def description(self) -> Description:
        return description_of(self.folder, self.given_dataset)

    @cached_property
    def task_spec(self) -> Any:
        """A user's class or its place, a built-in task's name, or None if the data decided."""
        if "task" in self.info.get("algo_flags", ()):
            return None
        spec = self._code("task")
        return type(spec) if isinstance(spec, Task) else spec

    def task(self, dataset: Dataset, device: torch.device) -> Task:
        """As an evaluation has it."""
        if tasks.is_users(self.task_spec):
            kind = tasks.find(self.task_spec)[1]
        else:
            kind = getattr(fedsim.tasks, self.description["task"].capitalize())
        loss = vars(stored_group(self.folder, LossSettings))
        values = loss | {key: self.config.get(key) for key in self.info.get("task_flags", ())}
        own = {each.name: values[each.name] for each in fields(kind) if values.get(each.name) is not None}
        return for_evaluation(kind(**own).attach(dataset, device))

    @torch.inference_mode(False)
    def model(self, client: int | str | None, swa: bool) -> TrainedModel:
        state = self._state(client, swa)
        dataset = self._outline()
        samples = Samples(
            dataset.input_shape,
            dataset.outputs,
            dataset.task,
            dataset.vocabulary,
            self.description.get("pad_id"),
            dataset.mean if dataset.images else (),
            dataset.std if dataset.images else (),
        )
        size = stored_group(self.folder, SizeSettings)
        pretrained = stored_group(self.folder, PretrainedSettings)
        with Redirect(_CPU):
            module = catalog.build_for(self._code("model"), samples, self.config["seed"], size, pretrained)
        has_doubles = any(weight.dtype == torch.float64 for weight in module.parameters())
        dtype = torch.float64 if has_doubles else torch.float32
        frozen.move(module, _CPU, dtype)
        weights.load(module, state, self.folder.path / "model.pt")
        forward = Forward(module, self.task(dataset, _CPU))
        if isinstance(forward.task, BuiltIn):
            with usercode.user_errors("cannot use the model"), undone(module), reseeded(0):
                forward.adapt(_made_up(self.description, dtype))
        self._require_same_base(forward)
        return TrainedModel(forward, self.description).eval()

    def _state(self, client: int | str | None, swa: bool) -> weights.State:
        path = self.folder.path
        status = Run(path).status
        # A run that is made longer still has the model of its earlier end.
        require(status == "done", f"{path} is {status}, and only a run that is done has its model")
        require(not swa or client is None, "the running average is of the global model, and no client's")
        require(not swa or "swa_start" in self.config, f"{path} ran without --swa-start")
        file = path / ("model_swa.pt" if swa else "model.pt")
        require(file.is_file(), f"{path} has lost its {file.name}; --resume writes it again")
        return weights.read(file) | ({} if client is None else self._own_state(self._number(client)))

    def _number(self, client: int | str) -> int:
        """From a name in the table's client column, or else a row of clients.csv."""
        names = self.folder.read_client_names()
        text = str(client)
        if text in names:
            return names.index(text)
        clients = len(self.folder.read_clients()[0])
        # Where hospitals are called 1 to 4, a number must never mean another one.
        are_numbered = not any(name.isdecimal() for name in names)
        known = textwrap.shorten(", ".join(names), 200) if names else f"numbered from 0 to {clients - 1}"
        require(
            are_numbered and text.isdecimal() and int(text) < clients,
            f"the clients of {self.folder.path} are {known}, and {client!r} is none of them",
        )
        return int(text)

    def _own_state(self, client: int) -> weights.State:
        """What a client has in place of the global model's values."""
        path = self.folder.path
        require(
            not self.info.get("classifies"),
            f"the clients of {path} predict by its algorithm's `classify`, such as the nearest prototype, so "
            "no model alone gives their scores; their weights are in model_personal.pt",
        )
        file = path / "model_personal.pt"
        if file.is_file():
            # A client that never trained has only the global model.
            return weights.read(file).get(str(client), {})
        require(
            "personal_loss" not in Run(path).columns(),
            f"{path} has no {file.name}; clients' whole models are saved only up to 1 GiB together",
        )
        return {}

    def _outline(self) -> Dataset:
        """The run's data set, without any samples."""
        described = self.description
        missing = Split(self.folder.path, "unstored")
        values = described["label_values"]
        return Dataset(
            train=missing,
            test=missing,
            val=None,
            class_names=described.get("classes", []),
            input_shape=tuple(described["fields"]["x"]["shape"]),
            images="pixel_mean" in described,
            mean=tuple(described.get("pixel_mean", [0.0])),
            std=tuple(described.get("pixel_std", [1.0])),
            augment=False,
            fingerprint=self.info["data"],
            label_values=tuple(values) if values else None,
            task=described["task"],
            outputs=described["outputs"],
            vocabulary=described["vocabulary"],
            target_mean=tuple(described.get("target_mean", ())),
            target_std=tuple(described.get("target_std", ())),
            preprocessing=described,
        )

    def _found(self, key: str) -> Any:
        """The run's own model, task or data: a name, a place or an object."""
        spec = self.config.get(key)
        original = self._original.get(key)
        if callable(original) or isinstance(original, Task):
            return original
        if not is_in_memory(spec):
            return spec
        found = vars(sys.modules["__main__"]).get(str(spec).removeprefix("__main__:"))
        require(found, f"{self.folder.path} was given its {key} in Python; pass {key}= again")
        return found

    def _code(self, key: str) -> Any:
        """Edited code might take the same weights, and compute something else with them."""
        if self._replaced.get(key) is not None:
            return self._replaced[key]
        recorded = self.info.get("code", {}).get(key)
        spec = self._found(key)
        if recorded is None:
            return spec
        way_out = f"If yours still computes the same, name it with --{key}, or {key}= in Python"
        try:
            now = read_code({key: type(spec) if isinstance(spec, Task) else spec}).digests.get(key)
        except BadInput as error:
            raise BadInput(f"{error}. {way_out}") from error
        require(
            now == recorded.rpartition("+")[2],
            f"the code of {self.config[key]} has changed since {self.folder.path} ran. {way_out}",
        )
        return spec

    def _require_same_base(self, forward: Forward) -> None:
        """model.pt leaves out the pretrained weights under an adapter."""
        if "constants" in self.info and frozen.base_names(forward.module):
            now = fingerprint(Layout(forward, personal=lambda module: False))
            require(
                np.isclose(now, self.info["constants"], rtol=1e-6, atol=0),
                f"the pretrained weights of {self.config['model']} are not those that this run adapted",
            )


def _made_up(description: Description, dtype: torch.dtype) -> Fields:
    """A batch that shows how the model gives its scores."""
    batch = {}
    for name, form in description["fields"].items():
        shape = (3, *form["shape"])
        if form["type"].startswith("float") or (name == "x" and "pixel_mean" in description):
            batch[name] = torch.rand(shape, dtype=dtype)
        else:
            kind = torch.bool if form["type"] == "bool" else torch.int64
            batch[name] = torch.full(shape, 0 if name in ("x", "y") else 1, dtype=kind)
    return batch
