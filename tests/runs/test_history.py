"""The history in a checkpoint of format 1."""

import pytest

from fedsim.runs.history import History


@pytest.mark.parametrize(
    ("lacks_test_ids", "expected"),
    [
        (True, {"round": 1, "test_acc": 50.0}),
        (False, {"round": 1, "test_acc": 50.0, "client_acc": 51.0, "client_acc_worst": 40.0}),
    ],
)
def test_estimates_for_natural_clients_are_dropped_from_old_rows(lacks_test_ids, expected):
    row = {"round": 1, "test_acc": 50.0, "client_acc": 51.0, "client_acc_worst": 40.0}
    saved = {"round": 1, "samples": 8, "loss": 0, "right": 0, "averaged": 0, "rows": [row]}
    assert History.restore(saved, False, lacks_test_ids).rows == [expected]
