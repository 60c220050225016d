"""FLamby's heart disease benchmark: logistic regression over four hospitals, beside pooled training.

python benchmarks/heart.py FOLDER [--seeds 5]

FOLDER holds the four processed.*.data files of https://archive.ics.uci.edu/dataset/45/heart+disease
(Janosi, Steinbrunn, Pfisterer and Detrano, 1988; CC BY 4.0). It needs scikit-learn, for FLamby's split.
The preparation, the settings and the published figures are those of Ogier du Terrail et al., "FLamby" (2022),
https://arxiv.org/abs/2210.04620
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import train_test_split

import fedsim

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
COLUMNS = [
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"),
    *("slope", "ca", "thal", "diagnosis"),
]
NOT_INPUTS = ["hospital", "sick", "is_test"]

# A multilabel task of one label is one logit with a sigmoid, as in FLamby.
COMMON = {
    **{"label": "sick", "task": "multilabel", "model": "linear", "normalize": False, "batch_size": 4},
    **{"schedule": "constant", "weight_decay": 0, "workers": 1, "precision": "fp32", "quiet": True},
}
FEDERATED = {"client_column": "hospital", "tau": 100, "rounds": 15, "momentum": 0, "weighting": "samples"}
ADAPTIVE = FEDERATED | {"server_lr": 0.01, "beta2": 0.999, "eps": 1e-8}
POOLED = {"ignore_columns": "hospital", "clients": 1, "optimizer": "adamw", "local_epochs": 1, "rounds": 50}
# Each method's settings, and FLamby's accuracy as the mean over hospitals and on the pooled test set.
METHODS: dict[str, tuple[dict[str, Any], str, str]] = {
    "Pooled": (POOLED | {"algo": "localsgd", "lr": 0.001}, "73.5 ± 0.3", "79.5 ± 0.3"),
    "FedAvg": (FEDERATED | {"algo": "fedavg", "lr": 0.001}, "68.5 ± 2.8", "74.8 ± 2.7"),
    "SCAFFOLD": (FEDERATED | {"algo": "scaffold", "lr": 0.001}, "68.4 ± 2.8", "74.8 ± 2.7"),
    "FedAdam": (ADAPTIVE | {"algo": "fedadam", "lr": 0.01}, "72.6 ± 1.4", "77.9 ± 1.5"),
    "FedYogi": (ADAPTIVE | {"algo": "fedyogi", "lr": 0.003162}, "73.1 ± 1.3", "77.9 ± 1.5"),
}


def read_patients(folder: Path) -> pd.DataFrame:
    """The 740 complete rows, each marked as for training or for testing."""
    frames = []
    for hospital in HOSPITALS:
        frame = pd.read_csv(folder / f"processed.{hospital}.data", names=COLUMNS, na_values="?")
        frame = frame.drop(columns=["slope", "ca", "thal"]).dropna().reset_index(drop=True)
        sick = (frame.pop("diagnosis") > 0).astype(int)
        # Switzerland has only one healthy patient.
        strata = None if hospital == "switzerland" else sick
        _, test = train_test_split(
            frame.index, train_size=0.66, test_size=0.34, random_state=43, stratify=strata
        )
        frames.append(frame.assign(hospital=hospital, sick=sick, is_test=frame.index.isin(test)))
    patients = pd.concat(frames, ignore_index=True)
    return pd.get_dummies(patients, columns=["cp", "restecg"], drop_first=True, dtype=float)


def standardised(patients: pd.DataFrame) -> pd.DataFrame:
    inputs = patients.drop(columns=NOT_INPUTS)
    train = inputs[~patients.is_test]
    return ((inputs - train.mean()) / (train.std() + 1e-9)).join(patients[NOT_INPUTS])


def train(patients: pd.DataFrame, folder: Path, settings: dict[str, Any]) -> dict[str, torch.Tensor]:
    folder.mkdir()
    for name, rows in (("train.csv", ~patients.is_test), ("test.csv", patients.is_test)):
        patients[rows].drop(columns="is_test").to_csv(folder / name, index=False)
    files = {"dataset": folder / "train.csv", "test_file": folder / "test.csv", "out": folder / "run"}
    run = fedsim.run(**COMMON, **settings, **{key: str(path) for key, path in files.items()})
    return torch.load(run.path / "model.pt")


def is_right(model: dict[str, torch.Tensor], patients: pd.DataFrame) -> pd.Series:
    """For each test patient. FLamby scores one model under both ways of standardising."""
    test = patients[patients.is_test]
    weight, bias = (tensor.numpy() for tensor in model.values())
    logits = test.drop(columns=NOT_INPUTS).to_numpy() @ weight[0] + bias[0]
    return test.sick == (logits > 0)


def spread(values: list[float]) -> str:
    mean = f"{100 * np.mean(values):.1f}"
    return f"{mean} ± {100 * np.std(values, ddof=1):.1f}" if len(values) > 1 else mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    patients = read_patients(args.folder)
    pooled = standardised(patients)
    apart = pd.concat(standardised(rows) for _, rows in patients.groupby("hospital"))

    print("| Method | Mean of the hospitals, % | FLamby | Pooled test set, % | FLamby |")
    print("|---|---|---|---|---|")
    for method in args.methods:
        settings, published_mean, published_pooled = METHODS[method]
        means = []
        pooled_scores = []
        with tempfile.TemporaryDirectory() as scratch:
            for seed in range(args.seeds):
                data = pooled if method == "Pooled" else apart
                model = train(data, Path(scratch, str(seed)), settings | {"seed": seed})
                means.append(is_right(model, apart).groupby(apart.hospital).mean().mean())
                pooled_scores.append(is_right(model, pooled).mean())
        figures = f"{spread(means)} | {published_mean} | {spread(pooled_scores)} | {published_pooled}"
        print(f"| {method} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
