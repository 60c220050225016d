"""From what the user asked for to a claimed folder: a new run, or an old one that goes on."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from shlex import quote
from typing import Any

from fedsim.data.dataset import is_same_data
from fedsim.data.settings import DATASETS
from fedsim.errors import BadInput, require
from fedsim.experiment.earlier import describe
from fedsim.experiment.experiment import Experiment
from fedsim.process.spec import Preflight
from fedsim.runs import checkpoint
from fedsim.runs.folder import RunFolder
from fedsim.settings import init
from fedsim.settings.files import FILES
from fedsim.settings.groups import INCIDENTAL
from fedsim.settings.run import RunSettings, resolve
from fedsim.settings.sources import Values, spell_out
from fedsim.util.fields import convert, flag

_LENGTH = {"epochs", "rounds"}
_NEED_GPUS = [("device", "cuda"), ("backend", "nccl")]
# In run.json's `code`, the versions that one run has trained under are joined by this, the oldest first.
_THEN = "+"
_NOT_THE_USERS = "built-in"


@dataclass(frozen=True)
class Request:
    """A run that is asked for and has passed the checks that need no data."""

    settings: RunSettings
    resumed: RunFolder | None = None
    """The folder of the run to go on with; not yet claimed."""
    allow_changed_code: bool = False

    def claim(self, experiment: Experiment, preflight: Preflight) -> RunFolder:
        """Take the run's folder and write what is known before the first round."""
        settings = experiment.settings
        if self.resumed:
            folder = RunFolder.reopen(self.resumed.path)
        else:
            folder = RunFolder.create(settings.output.out, settings.output.name, settings.label)
        try:
            if self.resumed:
                self._record_resume(folder, experiment, preflight)
            else:
                _record_start(folder, experiment, preflight)
            folder.write_clients(experiment.class_counts, experiment.dataset.group_names)
            folder.write_client_names(experiment.client_names)
            folder.write_preprocessing(describe(experiment.dataset, settings.model.model))
            # A checkpoint lacks some of what these give, such as the state of a client yet to train.
            weights = settings.first_weights
            if weights and not init.copy_in(folder.path):
                folder.write_copy(init.weights_file(weights), init.name_of_copy(weights))
        except BaseException as error:
            folder.release()
            if isinstance(error, OSError):
                raise BadInput(f"cannot write to {folder.path}: {error.strerror}") from error
            raise
        return folder

    def _record_resume(self, folder: RunFolder, experiment: Experiment, preflight: Preflight) -> None:
        info = folder.read_info()
        _check_resumable(folder, info, experiment)
        facts = _facts(experiment, preflight)
        # The code that a run of format 1 began with is unknown, and stays so.
        if "code" in info:
            facts["code"] = self._code_from_now_on(info["code"], folder)
        # Before run.json, whose count of rounds must never be above the config's.
        folder.write_config(experiment.settings.flat())
        folder.update_info(**facts)

    def _code_from_now_on(self, recorded: dict[str, str], folder: RunFolder) -> dict[str, str]:
        """A run that goes on under changed code gets a digest that neither version has."""
        now = self.settings.code.digests
        # The same samples may come from a function at one time, and from a file at another.
        keys = [key for key in now | recorded if key != "dataset" or (key in now and key in recorded)]
        # A run that recorded no digest of a file has one in its checkpoint.
        keys = [key for key in keys if key in recorded or key not in FILES]
        code = dict(recorded)
        for key in keys:
            versions = recorded.get(key, _NOT_THE_USERS).split(_THEN)
            current = now.get(key, _NOT_THE_USERS)
            if current == versions[-1]:
                continue
            require(
                key not in FILES,
                f"{flag(key)} {self.settings.flat()[key]} has changed since this run began; put it back",
            )
            require(
                self.allow_changed_code,
                f"the code of {flag(key)} {self.settings.flat()[key]} has changed since {folder.path} "
                f"last ran. Undo the edit, start a new run with --config {quote(str(folder.path))}, "
                "or add --allow-changed-code to go on under the new code",
            )
            code[key] = _THEN.join([*versions, current])
        return code


def read_request(given: Mapping[str, Any]) -> Request:
    """Check what was given, against the stored run if it names one with `resume`."""
    values = spell_out(given)
    path = convert("resume", str, values.pop("resume", None))
    allow_changed_code = convert("allow_changed_code", bool, values.pop("allow_changed_code", False))
    if path is None:
        require(not allow_changed_code, "--allow-changed-code goes with --resume")
        return Request(resolve(values).with_code())
    folder = RunFolder.reopen(path)
    folder.release()
    stored = folder.read_config()
    settings = resolve(values, _with_usable_placement(stored, values))
    _check_same_maths(settings, stored, values, folder)
    out = settings.output.out
    require(
        out is None or os.path.realpath(os.path.expanduser(out)) == os.path.realpath(folder.path),
        "a resumed run stays in its folder; leave out --out, or resume a copy",
    )
    if settings.model.init and "init" not in values:
        settings = replace(settings, init_copy=_stand_in_for(settings.model.init, folder))
    return Request(settings.with_code(), folder, allow_changed_code)


def _stand_in_for(weights: str, folder: RunFolder) -> str | None:
    """The run's copy, unless the original is intact. Other machines may have that, and lack the folder."""
    with suppress(BadInput):
        if init.digest(weights) == folder.read_info().get("code", {}).get("init"):
            return None
    copy = init.copy_in(folder.path.absolute())
    return str(copy) if copy else None


def _with_usable_placement(stored: Values, given: Values) -> Values:
    """The stored config, less the placement that may not suit this machine or the `given` device."""
    if any(key in given and given[key] != stored.get(key) for key in ("device", "backend")):
        return {key: value for key, value in stored.items() if key not in ("device", "backend", "workers")}
    # Going on bit for bit needs the old placement. But this may be another machine, without GPUs, where
    # `auto` works; and where there are some, `auto` chooses them and NCCL again.
    return {key: value for key, value in stored.items() if (key, value) not in _NEED_GPUS}


def _check_same_maths(settings: RunSettings, stored: Values, given: Values, folder: RunFolder) -> None:
    now = settings.flat()
    changed = settings.differences(stored) - INCIDENTAL
    if now["dataset"] not in DATASETS and stored.get("dataset") not in DATASETS:
        # A user's data may have moved. Its fingerprint tells whether it is the same.
        changed.discard("dataset")
    if "init" in now and "init" in stored:
        # So may the first weights, which have a digest.
        changed.discard("init")
    if changed - _LENGTH:
        # Another algorithm brings other flags along, and the message should name what the user changed.
        key = min(changed - _LENGTH, key=lambda key: (key != "algo", key not in given, key))
        raise BadInput(
            f"{flag(key)} is {stored.get(key, 'not set')} in {folder.path}, and {now.get(key)} would change "
            f"the maths of a resumed run; leave it out, or start a new run with --config {folder.path}"
        )
    length = "rounds" if "rounds" in now else "epochs"
    fitted = settings.rate.schedule == "cosine" or settings.stages.dp_epsilon
    require(
        length not in changed or not fitted,
        f"{flag(length)} cannot change: the run's cosine schedule or privacy noise was fitted to its length",
    )


def _check_resumable(folder: RunFolder, info: dict[str, Any], experiment: Experiment) -> None:
    require(
        is_same_data(experiment.dataset.identity, info),
        f"--dataset {experiment.settings.flat()['dataset']} does not hold the samples that this run began on",
    )
    require(
        experiment.plan.rounds >= info["rounds"],
        f"a resumed run cannot be made shorter than its {info['rounds']} rounds (--rounds, --epochs)",
    )
    checkpoint.newest(folder.path)


def _record_start(folder: RunFolder, experiment: Experiment, preflight: Preflight) -> None:
    settings = experiment.settings
    folder.update_info(
        name=settings.output.name or folder.path.resolve().name,
        explicit=settings.explicit,
        algo_flags=[*settings.algorithm_values],
        task_flags=[*settings.task_values],
        code=settings.code.digests,
        **_facts(experiment, preflight),
    )
    # This makes the folder a run's. Killed before it, the same command can simply start again.
    folder.write_config(settings.flat())


def _facts(experiment: Experiment, preflight: Preflight) -> dict[str, Any]:
    """What run.json says of every start, the first or a later one."""
    facts: dict[str, Any] = {
        "status": "running",
        "error": None,
        "rounds": experiment.plan.rounds,
        "task": experiment.task_name,
        **experiment.dataset.identity,
        "versions": preflight.versions,
        "hardware": preflight.hardware,
        "backend": preflight.placement.backend,
        "workers": [],
    }
    if preflight.privacy:
        facts["dp_noise"] = preflight.privacy.noise
    return facts
