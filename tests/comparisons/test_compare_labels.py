"""The labels' own values split rows only where they can change the result."""

from pathlib import Path

import pytest

from fedsim.comparisons.identity import identify
from fedsim.comparisons.records import Record


def record(**info):
    return Record(Path(), {"dataset": "table.npz"}, "done", {}, {"data": "same samples"} | info)


@pytest.mark.parametrize(("code", "are_seeds"), [({"model": "own"}, False), ({}, True)])
def test_other_label_values_are_another_experiment_under_a_users_model(code, are_seeds):
    one, other = identify([record(labels="plain", code=code), record(labels="0123abcd", code=code)]).values()
    assert (one == other) == are_seeds


def test_a_run_of_format_1_is_folded_with_a_later_one_on_the_same_samples():
    old, new = identify([record(), record(labels="0123abcd")]).values()
    assert old == new
