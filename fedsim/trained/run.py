"""`fedsim.Run`: a run's results, and its trained model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.runs import run as results

if TYPE_CHECKING:
    from fedsim.trained.model import TrainedModel


class Run(results.Run):
    """A view of a run's folder: its settings, its metrics and its model. It follows a run that is going."""

    def __init__(self, path: str | Path, given: Mapping[str, Any] | None = None) -> None:
        """`given` is what `fedsim.run` was called with. A config has only the names of its objects."""
        super().__init__(path)
        self._given = dict(given or {})

    @property
    def client_names(self) -> list[str]:
        """What a table's client column calls client 0, 1 and so on. Empty for other data."""
        return self._folder.read_client_names()

    def model(
        self,
        client: int | str | None = None,
        *,
        swa: bool = False,
        model: Any = None,
        task: Any = None,
        dataset: Any = None,
    ) -> TrainedModel:
        """The global model, or a `client`'s own, in evaluation mode. It takes samples as you hold them:

            fedsim.Run("runs/heart").model().predict(pd.read_csv("new-patients.csv"))

        A `client` is its name in a table's client column, or else its number from 0.
        `swa` gives the running average of --swa-start. Pass `model` or `task` if the run's own code is no
        longer where it was. Only a run of fedsim 0.1.0 whose data has moved needs the `dataset`.
        """
        from fedsim.trained.loading import StoredRun

        stored = StoredRun(self._folder, self._given, {"model": model, "task": task, "dataset": dataset})
        return stored.model(client, swa)

    def evaluate(
        self,
        dataset: Any = None,
        *,
        client: int | str | None = None,
        swa: bool = False,
        model: Any = None,
        task: Any = None,
        device: str = "auto",
        **data: Any,
    ) -> dict[str, Any]:
        """The model's scores on the run's test set, or on another `dataset`, as `fedsim eval` gives them.

        `dataset` is what `fedsim.run` takes, or one set such as (inputs, labels). If it has no test set, all
        of it is scored. The other keywords are `test_file`, `label`, `text_column`, `test_samples` and
        `data_dir`. The keys are `samples`, and those of the metrics, such as `test_acc`.
        """
        from fedsim.trained.loading import StoredRun
        from fedsim.trained.scoring import evaluate

        stored = StoredRun(self._folder, self._given, {"model": model, "task": task, "dataset": dataset})
        return evaluate(stored, data, client, swa, device)
