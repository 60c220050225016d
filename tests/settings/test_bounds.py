"""Limits that are declared on an algorithm's fields."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
from torch import nn

from fedsim import Algorithm, BadInput, bounded, is_norm
from fedsim.settings.run import resolve
from fedsim.util.fields import help_of


@dataclass(frozen=True)
class Limited(Algorithm):
    decay_rate: float = bounded(0.5, at_least=0, below=1)
    """How fast it decays."""
    pull: float | None = bounded(None, above=0, at_most=2)


class NewDefault(Limited):
    decay_rate: float = 0.9


class NewBounds(Limited):
    decay_rate: float = bounded(5.0, above=1)


class Constant(Limited):
    decay_rate: ClassVar[float] = 7.0


@pytest.mark.parametrize("algo", [Limited, NewDefault])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"decay_rate": -0.1}, "--decay-rate must be at least 0 and below 1, not -0.1"),
        ({"decay_rate": 1}, "--decay-rate must be at least 0 and below 1, not 1"),
        ({"pull": 0}, "--pull must be above 0 and at most 2, not 0"),
        ({"pull": 2.5}, "--pull must be above 0 and at most 2, not 2.5"),
    ],
)
def test_a_value_out_of_bounds_is_refused_as_a_flag_and_in_python(algo, flags, words):
    with pytest.raises(BadInput, match=words):
        resolve({"algo": algo, **flags})
    with pytest.raises(ValueError, match=words):
        algo(**flags)


def test_closed_ends_and_none_pass_and_nan_does_not():
    assert vars(Limited(decay_rate=0, pull=2)) == {"decay_rate": 0, "pull": 2}
    assert vars(Limited()) == {"decay_rate": 0.5, "pull": None}
    with pytest.raises(ValueError, match="not nan"):
        Limited(decay_rate=float("nan"))


@pytest.mark.parametrize(("algo", "value"), [(NewDefault, 0.9), (NewBounds, 5), (Constant, 7)])
def test_a_subclass_may_change_the_default_or_the_bounds_or_fix_the_value(algo, value):
    assert resolve({"algo": algo}).algorithm.decay_rate == value


def test_a_class_without_the_decorator_has_its_own_defaults_from_its_first_call():
    class Fresh(Limited):
        decay_rate: float = 0.25
        extra: int = 1

    assert vars(Fresh(extra=2)) == {"decay_rate": 0.25, "pull": None, "extra": 2}


def test_a_new_default_that_a_dataclass_would_ignore_is_refused():
    class Unannotated(Limited):
        decay_rate = 0.25

    with pytest.raises(BadInput, match=r"`decay_rate: float = 0\.25`"):
        resolve({"algo": Unannotated})


def test_help_shows_the_bounds():
    helps = help_of(Limited)
    assert helps["decay_rate"] == "How fast it decays; at least 0 and below 1"
    assert helps["pull"] == "above 0 and at most 2"


def test_is_norm_knows_torchs_normalisation_layers():
    norms = [nn.BatchNorm1d(2), nn.LazyBatchNorm2d(), nn.InstanceNorm3d(2), nn.SyncBatchNorm(2)]
    norms += [nn.GroupNorm(1, 2), nn.LayerNorm(2), nn.RMSNorm(2)]
    assert all(map(is_norm, norms))
    assert not any(map(is_norm, [nn.Linear(2, 2), nn.Dropout(), nn.Sequential(*norms)]))
