"""Choosing a task, its flags, and what is said of a slip in one."""

import pytest
from choosing import Chosen
from own_tasks import HERE, Sparse, write_case
from torch.nn import functional as F

import fedsim
from fedsim.errors import BadInput
from fedsim.settings.run import resolve
from fedsim.tasks import Classification, Regression

SPARSE = f"{HERE}:Sparse"


def test_a_files_only_task_is_found_and_its_fields_are_flags(tmp_path):
    source = tmp_path / "focal.py"
    source.write_text(
        "from fedsim.tasks import Classification\nclass Mine(Classification):\n  gamma: float = 2"
    )
    flat = resolve({"task": str(source), "gamma": 3, "label_smoothing": 0.1}).flat()
    assert (flat["task"], flat["gamma"], flat["label_smoothing"]) == (f"{source}:Mine", 3, 0.1)


def test_an_instance_stands_for_its_class_and_flags():
    assert resolve({"task": Sparse(sparsity=2)}).task_values == {"sparsity": 2}
    assert resolve({"task": Sparse(sparsity=2), "sparsity": 3}).task_values == {"sparsity": 3}
    by_name = resolve({"task": "classification", "class_weights": "1,2"}).flat()
    assert resolve({"task": Classification(class_weights="1:2.0")}).flat() == by_name
    assert resolve({"task": Regression}).data.task == "regression"


def test_a_task_that_is_replaced_takes_its_flags_along(tmp_path):
    (tmp_path / "run.toml").write_text(f'task = "{SPARSE}"\nsparsity = 2')
    assert "sparsity" not in resolve({"config": str(tmp_path / "run.toml"), "task": "regression"}).flat()


class Lossless(fedsim.Task):
    pass


class American(Sparse):
    def summarize(self, samples):
        return {}


class Clashing(Sparse):
    mu: float = 1


class Annotated(Sparse):
    goal: str = "loss"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"task": "regresion"}, "Did you mean regression"),
        ({"task": f"{HERE}:dense"}, "not a subclass of fedsim.Task"),
        ({"task": str(HERE)}, "defines several tasks"),
        ({"task": 3}, "--task takes a name"),
        ({"task": SPARSE, "sparsity": -1}, "--sparsity must be at least 0"),
        ({"task": Lossless}, "needs a method `loss"),
        ({"task": American}, "Did you mean summarise"),
        ({"task": Clashing, "algo": "fedprox"}, "Clashing.mu has the name of another flag"),
        ({"task": Annotated}, "Annotated.goal is not a flag"),
        ({"class_weights": "1:-1"}, "--class-weights takes balanced"),
        ({"label_smoothing": 1}, "--label-smoothing is a fraction"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises(BadInput, match=message):
        resolve(given)


def task_with(**members):
    def loss(self, output, batch):
        return F.cross_entropy(output, batch["y"], reduction="none")

    return type("Mine", (fedsim.Task,), {"loss": loss} | members)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": task_with(loss=lambda self, z, batch: z.mean())}, r'of shape \[\]\. Use reduction="none"'),
        ({"task": task_with(loss=lambda self, z, batch: batch["label"])}, "Mine.loss fails.*KeyError"),
        ({"task": task_with(measure=lambda self, z, batch: {"top": 1.0})}, "'top' of Mine.measure must be"),
        ({"task": task_with(measure=lambda self, z, batch: {"top 5": z[:, 0]})}, "only letters, digits"),
        ({"task": task_with(record=lambda self, z, batch: {"loss": z})}, "that name is taken"),
        ({"task": task_with(summarise=lambda self, samples: samples["y"])}, "Mine.summarise fails: KeyError"),
        ({"task": task_with(goal="dice")}, "say which way Mine.goal is better"),
        ({"task": task_with(goal="auc")}, "goal is 'auc', but the task's figures are loss"),
        ({"task": task_with(better={"dice": "max"})}, 'must be "higher" or "lower"'),
        ({"task": task_with(), "label_smoothing": 0.1}, "--label-smoothing means nothing to .* Mine"),
        ({"class_weights": "1:2"}, "a number for each of the data's 3 classes"),
    ],
)
def test_a_task_that_cannot_work_is_refused_before_the_run(tmp_path, settings, message):
    data = write_case(tmp_path, "classification")
    with pytest.raises(BadInput, match=message):
        Chosen(tmp_path, data["model"], data, **settings)


def test_wrong_class_weights_are_refused_with_a_built_in_model_too(tmp_path):
    with pytest.raises(BadInput, match="3 classes, with colons between them, in this order: 0, 1, 2"):
        Chosen(tmp_path, "linear", class_weights="1:2")


def test_balanced_weights_are_refused_in_a_private_run(tmp_path):
    pytest.importorskip("opacus")
    with pytest.raises(BadInput, match="without any noise"):
        Chosen(tmp_path, "linear", class_weights="balanced", dp_clip=1, dp_noise=1)


def test_an_algorithm_that_needs_classes_says_so(tmp_path):
    class ByClass(fedsim.Algorithm):
        needs_classes = True

    data = write_case(tmp_path, "regression")
    with pytest.raises(BadInput, match=r"byclass needs one class for each sample.* task is regression"):
        Chosen(tmp_path, "linear", data, algo=ByClass)
