"""From what the user asked for to a claimed folder: a new run, or an old one that goes on."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedsim.data.settings import DATASETS
from fedsim.errors import BadInput, require
from fedsim.fields import convert, flag
from fedsim.results.folder import RunFolder
from fedsim.runtime import checkpoint
from fedsim.runtime.job import Experiment, Findings
from fedsim.settings.groups import INCIDENTAL
from fedsim.settings.run import RunSettings, resolve
from fedsim.settings.sources import spell_out

_LENGTH = {"epochs", "rounds"}
_NEED_GPUS = [("device", "cuda"), ("backend", "nccl")]


@dataclass(frozen=True)
class Request:
    settings: RunSettings
    resumed: RunFolder | None
    """The folder of the run to go on with; not yet claimed."""

    def claim(self, experiment: Experiment, findings: Findings) -> RunFolder:
        """Take the run's folder and write what is known before the first round."""
        settings, dataset = experiment.settings, experiment.dataset
        if self.resumed:
            folder = RunFolder.reopen(self.resumed.path)
        else:
            folder = RunFolder.create(settings.output.out, settings.output.name, settings.label)
        try:
            if self.resumed:
                _check_resumable(folder, experiment)
                # Before run.json, whose count of rounds must never be above the config's.
                folder.write_config(settings.flat())
            else:
                name = settings.output.name or folder.path.resolve().name
                folder.update_info(
                    name=name,
                    explicit=settings.explicit,
                    algo_flags=[*settings.algorithm_values],
                    code=settings.code.digests,
                )
            folder.update_info(
                status="running",
                error=None,
                rounds=experiment.plan.rounds,
                data=dataset.fingerprint,
                versions=findings.versions,
                hardware=findings.hardware,
                backend=findings.placement.backend,
                workers=[],
                **({"dp_noise": findings.privacy.noise} if findings.privacy else {}),
            )
            if not self.resumed:
                # This makes the folder a run's. Killed before it, the same command can simply start again.
                folder.write_config(settings.flat())
            folder.write_clients(experiment.class_counts, dataset.class_names)
        except BaseException as error:
            folder.release()
            if isinstance(error, OSError):
                raise BadInput(f"cannot write to {folder.path}: {error.strerror}") from error
            raise
        return folder


def read_request(given: Mapping[str, Any]) -> Request:
    values = spell_out(given)
    path = convert("resume", str, values.pop("resume", None))
    if path is None:
        return Request(resolve(values).with_code(), None)
    folder = RunFolder.reopen(path)
    folder.release()
    stored = folder.read_config()
    # Going on bit for bit needs the old placement. But this may be another machine, without GPUs, where
    # `auto` works; and where there are some, `auto` chooses them and NCCL again.
    base = {key: value for key, value in stored.items() if (key, value) not in _NEED_GPUS}
    if any(values.get(key, stored.get(key)) != stored.get(key) for key in ("device", "backend")):
        base = {key: value for key, value in base.items() if key not in ("device", "backend", "workers")}
    settings = resolve(values, base)
    now = settings.flat()
    changed = {key for key in {*now, *settings.explicit} - INCIDENTAL if now.get(key) != stored.get(key)}
    if not DATASETS.keys() & {now["dataset"], stored.get("dataset")}:
        # A user's data may have moved. Its fingerprint tells whether it is the same.
        changed -= {"dataset"}
    # Another algorithm brings other flags along, and the message should name what the user changed.
    for key in sorted(changed - _LENGTH, key=lambda key: (key != "algo", key not in values, key)):
        raise BadInput(
            f"{flag(key)} is {stored.get(key, 'not set')} in {folder.path}, and {now.get(key)} would change "
            f"the maths of a resumed run; leave it out, or start a new run with --config {folder.path}"
        )
    for key in sorted(changed & now.keys()):
        require(
            settings.rate.schedule != "cosine" and not settings.stages.dp_epsilon,
            f"{flag(key)} cannot change: the run's cosine schedule or privacy noise was fitted to its length",
        )
    out = settings.output.out
    require(
        out is None or os.path.realpath(os.path.expanduser(out)) == os.path.realpath(folder.path),
        "a resumed run stays in its folder; leave out --out, or resume a copy",
    )
    return Request(settings.with_code(), folder)


def _check_resumable(folder: RunFolder, experiment: Experiment) -> None:
    info = folder.read_info()
    require(
        info.get("data") == experiment.dataset.fingerprint,
        f"--dataset {experiment.settings.flat()['dataset']} does not hold the samples that this run began on",
    )
    require(
        experiment.plan.rounds >= info["rounds"],
        f"a resumed run cannot be made shorter than its {info['rounds']} rounds (--rounds, --epochs)",
    )
    checkpoint.newest(folder.path)
