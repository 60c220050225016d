"""What a run's scores are called, which way each is better, and how they are written for people."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

Direction = Literal["higher", "lower"]

# In the order in which they would be a goal.
_KNOWN: dict[str, Direction] = {
    **dict.fromkeys(("acc", "balanced_acc", "auc", "f1", "miou"), "higher"),
    **dict.fromkeys(("rmse", "mae", "perplexity", "loss"), "lower"),
    "r2": "higher",
}
_PERCENT = ("acc", "balanced_acc")
_WORDS = {
    "acc": "accuracy",
    "balanced_acc": "balanced accuracy",
    "f1": "F1",
    "auc": "AUC",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
    "miou": "mIoU",
}


class _Scope(NamedTuple):
    """How the columns of one model on one set of samples are named, in metrics.csv and for people."""

    prefix: str
    suffix: str
    words: str


# Of two that fit a column, the first is right.
_SCOPES = {
    "train": _Scope("train_", "", "training"),
    "test": _Scope("test_", "", "test"),
    "val": _Scope("val_", "", "validation"),
    "personal_val": _Scope("personal_val_", "", "personal validation"),
    "personal": _Scope("personal_", "", "personal"),
    "swa": _Scope("swa_", "", "SWA"),
    "worst": _Scope("client_", "_worst", "worst clients'"),
    "client": _Scope("client_", "", "client"),
}
_PERSONAL_SCOPES = {"test": "personal", "val": "personal_val"}


class Score(NamedTuple):
    """The two parts of a column's name: `val_auc` is the metric `auc` in the scope `val`."""

    scope: str
    """train, test, val, personal, personal_val, swa, client or worst; empty for a column such as `drift`."""
    name: str

    @classmethod
    def of(cls, column: str) -> Self:
        for scope, (prefix, suffix, _) in _SCOPES.items():
            if column.startswith(prefix) and column.endswith(suffix):
                return cls(scope, column.removeprefix(prefix).removesuffix(suffix))
        return cls("", column)

    @property
    def column(self) -> str:
        if not self.scope:
            return self.name
        return _SCOPES[self.scope].prefix + self.name + _SCOPES[self.scope].suffix


def personal_column(column: str) -> str | None:
    """For a score of the global model, the column that has the same score of the clients' own models."""
    scope, name = Score.of(column)
    return Score(_PERSONAL_SCOPES[scope], name).column if scope in _PERSONAL_SCOPES else None


@dataclass(frozen=True)
class Scoring:
    """What a run's task says of its metrics, by their names without a scope. run.json has these fields."""

    goal: str = "acc"
    """The metric that the summary leads with, and that `--pick` and `--target` go by."""
    better: Mapping[str, Direction] = field(default_factory=dict)
    """The built-in tasks' metrics need no entry."""
    percent: tuple[str, ...] = _PERCENT
    """The metrics that run from 0 to 100."""

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Self:
        """From run.json. A folder that does not say is a classifier's."""
        return cls(info.get("goal", "acc"), info.get("better", {}), tuple(info.get("percent", _PERCENT)))

    @classmethod
    def from_columns(cls, columns: Iterable[str]) -> Self:
        """For a file that has only its header to go by. Test scores come first, and accuracy among them."""
        scores = [Score.of(column) for column in columns]
        for scopes in (("test", "personal"), ("val",), ("train",)):
            names = [name for scope, name in scores if scope in scopes]
            if names:
                return cls(next((name for name in _KNOWN if name in names), names[0]))
        return cls("loss")

    def as_info(self) -> dict[str, Any]:
        return {"goal": self.goal, "better": dict(self.better), "percent": list(self.percent)}

    def direction(self, column: str) -> Direction | None:
        """Which way this column is better, or None if nothing says."""
        name = Score.of(column).name
        return self.better.get(name, _KNOWN.get(name))

    def unit(self, column: str) -> str:
        return "%" if Score.of(column).name in self.percent else ""

    def heading(self, column: str) -> str:
        """Such as `test accuracy (%)`, for a table or an axis."""
        return title(column) + (" (%)" if self.unit(column) else "")

    def decimals(self, column: str, value: float) -> int:
        """Two for a percentage. Other figures get four significant digits, or all their whole ones."""
        if self.unit(column):
            return 2
        if not 0 < abs(value) < float("inf"):
            return 3
        exponent = int(f"{value:.3e}".partition("e")[2])
        return min(max(3 - exponent, 0), 12)

    def text(self, column: str, value: float) -> str:
        """Such as `91.25%` or `0.5031`."""
        return f"{value:.{self.decimals(column, value)}f}{self.unit(column)}"

    def phrase(self, column: str, value: float) -> str:
        """Such as `test accuracy 91.25%`."""
        return f"{title(column)} {self.text(column, value)}"


def words(name: str) -> str:
    """A metric as people call it."""
    return _WORDS.get(name, name)


def title(column: str) -> str:
    """Such as `validation accuracy`."""
    scope, name = Score.of(column)
    return f"{_SCOPES[scope].words} {words(name)}" if scope else name
