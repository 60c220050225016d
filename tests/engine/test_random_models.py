"""A few seeds of benchmarks/random_models.py."""

import pytest
from running import ROOT

from fedsim.engine.stacked import norms
from fedsim.engine.stacked.tensor import rows_of
from fedsim.util.usercode import load_file

random_models = load_file(ROOT / "benchmarks/random_models.py")
INSTANCE_NORM_ON_ONE_IMAGE = 183


@pytest.mark.parametrize("seed", [*range(40), INSTANCE_NORM_ON_ONE_IMAGE])
def test_both_engines_equal_float64_pytorch(cpu_kernels, seed):
    assert random_models.faults(seed) == []


def test_the_models_find_a_fault_in_a_rule(monkeypatch):
    """Each client gets another's normalisation weights."""
    monkeypatch.setattr(
        norms, "_joined", lambda value, n: None if value is None else rows_of(value, n).roll(1, 0).flatten()
    )
    assert any(random_models.faults(seed) for seed in range(40))
