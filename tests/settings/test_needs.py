"""One record says what an algorithm needs, and no hook gets past those who refuse by it."""

import pytest

from fedsim import Algorithm, BadInput, head, needs
from fedsim.algorithm import HOOKS
from fedsim.algorithms.fedavg import FedAvg
from fedsim.needs import Needs
from fedsim.settings.run import resolve

PRIVATELY = {"dp_clip": 1.0, "dp_noise": 0.0, "tau": 1}


def hooks(algorithm):
    return Needs.of(algorithm()).hooks - {"update"}


def test_a_hook_that_nobody_has_classified_is_refused_under_privacy(monkeypatch):
    monkeypatch.setattr(Algorithm, "peek", lambda self, server: None, raising=False)
    monkeypatch.setattr(needs, "HOOKS", (*HOOKS, "peek"))

    class Peeking(FedAvg):
        def peek(self, server):
            pass

    resolve({"algo": Peeking})
    with pytest.raises(BadInput, match=r"has a hook \(`peek`\), which the privacy accounting does not cover"):
        resolve({"algo": Peeking} | PRIVATELY)


def test_every_public_method_of_the_interface_is_a_hook():
    methods = {name for name in dir(Algorithm) if callable(getattr(Algorithm, name)) and name[0] != "_"}
    assert methods - {"overrides"} == set(HOOKS)


def test_layers_kept_by_name_are_refused_under_privacy():
    class Headless(FedAvg):
        def personal_layers(self, model):
            return [head(model)]

    with pytest.raises(BadInput, match="weights that stay on the clients"):
        resolve({"algo": Headless} | PRIVATELY)


def test_a_local_loss_goes_with_privacy():
    class Doubled(FedAvg):
        def loss(self, clients, server):
            return 2 * clients.batch.forward().loss

    assert hooks(Doubled) == {"loss"}
    assert resolve({"algo": Doubled} | PRIVATELY).stages.dp_clip == 1


def test_an_algorithm_that_is_private_by_default_gets_the_defaults_of_privacy():
    class Private(Algorithm):
        defaults = {"dp_clip": 1.0, "dp_noise": 0.0}  # noqa: RUF012

    class Normalising(FedAvg):
        defaults = Private.defaults | {"normalize": True}

    assert not resolve({"algo": Private}).data.normalize
    assert resolve({"algo": Normalising}).data.normalize
    assert resolve({"algo": Normalising}).rounds.weighting == "uniform"


def test_flags_and_helpers_of_older_plug_ins_are_not_hooks():
    class Older(FedAvg):
        family: str = "huber"
        local_model: float = 0.5

        def loss(self, difference):
            return difference.square()

        def receive(self, clients, server):
            return clients.x - server.x

        def send(self, clients, server):
            return {"delta": self.loss(self.receive(clients, server))}

    class Heir(Older):
        def send(self, clients, server):
            return {"delta": clients.x - server.x}

    for algorithm in (Older, Heir):
        assert hooks(algorithm) == {"send"}
        settings = resolve({"algo": algorithm, "family": "cauchy", "local_model": 2})
        assert settings.algorithm.local_model == 2


def test_a_newer_hook_does_not_hide_the_helper_of_a_mixin():
    class Helpers:
        def loss(self, difference):
            return difference**2

    class Older(FedAvg, Helpers):
        def send(self, clients, server):
            return {"delta": self.loss(clients.x - server.x)}

    assert resolve({"algo": Older}).algorithm.loss(3) == 9
    assert hooks(Older) == {"send"}


def test_an_older_flag_without_a_default_is_still_required():
    class Older(Algorithm):
        loss: str

    with pytest.raises(BadInput, match="needs --loss"):
        resolve({"algo": Older})


def test_a_hook_that_a_newer_algorithm_also_calls_itself_stays_a_hook():
    class Mixed(FedAvg):
        def local_model(self, clients, server):
            return (clients.x + server.x) / 2

        def correct(self, clients, server):
            clients.grad = clients.batch.gradient(self.local_model(clients, server))

    assert hooks(Mixed) == {"local_model", "correct"}


def test_a_hook_with_other_parameters_is_refused_with_the_right_ones():
    class Mine(FedAvg):
        def loss(self, output, target):
            return output

    with pytest.raises(BadInput, match=r"Mine.loss. .* `def loss\(self, clients, server\)`"):
        resolve({"algo": Mine})
