"""An algorithm that was written for 0.1.0 may have a flag with the name of a newer one."""

from dataclasses import field, make_dataclass

import pytest
from running import small

import fedsim
from fedsim.algorithms.fedavg import FedAvg
from fedsim.errors import BadInput
from fedsim.settings.run import _FIRST_FLAGS, GROUPS, TYPES, resolve

# `init` is a hook, so no algorithm has such a flag.
NEWER = sorted(TYPES.keys() - {*_FIRST_FLAGS.split(), "init"})


def with_flag(name):
    return make_dataclass("Own", [(name, float, field(default=0.25))], bases=(FedAvg,), frozen=True)


@pytest.mark.parametrize("name", NEWER)
def test_the_algorithms_flag_wins_and_the_newer_one_keeps_its_default(name):
    usual = resolve({"algo": "fedavg"})
    settings = resolve({"algo": with_flag(name), name: 0.75})
    assert getattr(settings.algorithm, name) == settings.flat()[name] == 0.75
    assert all(getattr(settings, group) == getattr(usual, group) for group in GROUPS)


def test_a_flag_of_the_first_release_is_still_taken():
    with pytest.raises(BadInput, match="fedsim's own --tau"):
        resolve({"algo": with_flag("tau")})


class Named(FedAvg):
    task: str = "mine"
    label: int = 1
    select: float = 0.5


def test_such_a_run_trains_and_resumes(tmp_path):
    given = small(tmp_path, algo=Named, task="other", label=3, rounds=1, workers=1, schedule="constant")
    run = fedsim.run(**given, quiet=True)
    run = fedsim.run(resume=run.path, algo=Named, rounds=2, quiet=True)
    assert run.status == "done"
    assert (run.config["task"], run.config["label"], run.config["select"]) == ("other", 3, 0.5)
