"""The model, the algorithm's state and the messages of an experiment, built on one device."""

from functools import cached_property

import torch
from torch import Tensor, nn

from fedsim import usercode
from fedsim.data.dataset import Dataset
from fedsim.errors import require
from fedsim.hooks import Hooks
from fedsim.models import catalog
from fedsim.runtime.job import Experiment
from fedsim.seeding import derive
from fedsim.stages.uplink import Uplink
from fedsim.training import probe
from fedsim.training.inputs import Inputs
from fedsim.training.layout import STATISTICS, Layout, Rows
from fedsim.training.model.devices import Redirect, move_other_tensors
from fedsim.training.model.forward import Forward
from fedsim.training.model.snapshot import undone
from fedsim.training.model.state import HiddenState
from fedsim.training.optimizer import RowOptimizer


class Kit:
    """The trial before a run and each of its workers build the same one."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        settings, dataset = experiment.settings, experiment.dataset
        seed, clients = settings.rounds.seed, experiment.plan.clients
        self._settings, self.algorithm = settings, settings.algorithm
        self.is_users_model = usercode.is_reference(settings.model.model)
        # On the CPU whatever it says, so that every worker on any device draws the same weights.
        with Redirect(torch.device("cpu")):
            model = catalog.build(settings.model.model, dataset.input_shape, dataset.classes, seed)
        doubles = any(weight.dtype == torch.float64 for weight in model.parameters())
        dtype = torch.float64 if doubles else torch.float32
        self.inputs = Inputs(dataset, dataset.train, device, dtype)
        with usercode.blamed("cannot use the model"):
            model.to(device, dtype)
            self.layout = (
                self._study(model, dataset) if self.is_users_model else Layout(model, self.algorithm.personal)
            )
        require(self.layout.shared["weights"], f"{settings.label} keeps all of this model's weights personal")
        torch.manual_seed(derive(seed, "start"))
        self.model = self.layout.read()
        """The server's model as one row. Its personal columns keep their first values."""
        self.optimizer = RowOptimizer(settings.optimizer)
        self.shared_optimizer = self.optimizer.state(self.model["weights"])
        """The one optimizer state of clients in lockstep."""
        self.template = self.layout.parts(self.model)
        with usercode.blamed(settings.label):
            self.hooks = Hooks(self.algorithm, self.template["weights"][0], clients, seed)
            self.traffic = self.hooks.rehearse()
        messages = {"round": self.traffic.shapes}
        if self.algorithm.overrides("lockstep"):
            messages["lockstep"] = {"grad": self.hooks.server.x.shape}
        self.uplinks = {
            name: Uplink(name, shapes, settings.stages, self.layout, clients, seed)
            for name, shapes in messages.items()
        }
        self.template |= {f"state/{name}": row for name, row in self.hooks.initial.items()}
        # Where momentum is kept, a client that leaves lockstep takes the shared state with it.
        keep = settings.optimizer.keep_momentum
        self.template |= self.shared_optimizer if keep else self.optimizer.state(self.model["weights"])
        for uplink in self.uplinks.values():
            self.template |= uplink.state

    def _study(self, model: nn.Module, dataset: Dataset) -> Layout:
        """Find out how a user's model must be called, and what its clients must keep."""
        move_other_tensors(model, self.samples.device)
        forward = Forward(model)
        # Its own `train` may freeze weights.
        forward.set_training(True)
        with usercode.blamed(f"the model fails on a batch of shape {[3, *dataset.input_shape]}"):
            with undone(model):
                forward.adapt(self.samples[:3], dataset.classes, dataset.label_values)
            state = HiddenState(forward, self.samples)
        forward.set_training(True)
        return Layout(forward, self.algorithm.personal, state.carried, state.require_unchanged)

    def spread_samples(self, count: int) -> Tensor:
        """So many training inputs, from all over the set."""
        return self.inputs[torch.linspace(0, len(self.inputs) - 1, count, dtype=torch.float64).long()]

    @cached_property
    def samples(self) -> Tensor:
        """A few training inputs to try the model on."""
        return self.spread_samples(probe.SAMPLES)

    @cached_property
    def statistics(self) -> Rows:
        """The buffers that travel with a message. Under privacy a model has only constant ones."""
        if self.algorithm.overlap or self._settings.stages.dp_clip:
            return {}
        return {kind: self.template[kind] for kind in STATISTICS if kind in self.template}

    def kept(self, uplink: str) -> list[str]:
        """The keys of what a client keeps after sending this kind of message."""
        keys = [key for key in self.template if key.startswith(("own/", "state/", f"{uplink}/"))]
        if uplink == "round" and self._settings.optimizer.keep_momentum:
            keys += self.shared_optimizer
        if self.algorithm.overlap:
            keys += [key for key in self.template if "/" not in key]
        return keys

    @cached_property
    def kept_bytes(self) -> int:
        """For each client that has trained."""
        return sum(self.template[key].nbytes for key in {k for name in self.uplinks for k in self.kept(name)})
