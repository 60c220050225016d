"""From what the user asked for to a claimed folder: a new run, or an old one that goes on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedsim.errors import BadInput, require
from fedsim.results.folder import RunFolder
from fedsim.runtime.job import Experiment, Findings
from fedsim.settings.fields import convert, flag, types_of
from fedsim.settings.run import GROUPS, RunSettings, resolve
from fedsim.settings.sources import spell_out

# These change where and how a run is computed or shown, and its results only by rounding.
_FREE = {
    *(key for group in ("placement", "output", "trackers") for key in types_of(GROUPS[group])),
    *("data_dir", "engine", "wave", "eval_every"),
}
_LENGTH = {"epochs", "rounds"}


@dataclass(frozen=True)
class Request:
    settings: RunSettings
    resumed: RunFolder | None
    """The folder of the run to go on with; not yet claimed."""

    def claim(self, experiment: Experiment, findings: Findings) -> RunFolder:
        """Take the run's folder and write what is known before the first round."""
        settings, dataset = experiment.settings, experiment.dataset
        if self.resumed:
            _check_resumable(self.resumed.read_info(), experiment)
            folder = RunFolder.reopen(self.resumed.path)
        else:
            folder = RunFolder.create(settings.output.out, settings.output.name, settings.label)
        try:
            if not self.resumed:
                folder.write_clients(experiment.class_counts, dataset.class_names)
                name = settings.output.name or folder.path.resolve().name
                folder.update_info(
                    name=name, explicit=settings.explicit, algo_flags=[*settings.algorithm_values]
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
            folder.write_config(settings.flat())
        except OSError as error:
            folder.release()
            raise BadInput(f"cannot write to {folder.path}: {error.strerror}") from error
        return folder


def read_request(given: Mapping[str, Any]) -> Request:
    values = spell_out(given)
    path = convert("resume", str, values.pop("resume", None))
    if path is None:
        return Request(resolve(values), None)
    folder = RunFolder.reopen(path)
    folder.release()
    stored = folder.read_config()
    # The run may be on another machine now, so its old placement holds only if it is asked for again.
    base = {key: value for key, value in stored.items() if key not in ("device", "workers", "backend")}
    settings = resolve(values, base)
    now = settings.flat()
    changed = {key for key in now.keys() | set(settings.explicit) if now.get(key) != stored.get(key)} - _FREE
    for key in sorted(changed - _LENGTH):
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
        out is None or RunFolder(out).path.expanduser().resolve() == folder.path.resolve(),
        "a resumed run stays in its folder; leave out --out, or resume a copy",
    )
    return Request(settings, folder)


def _check_resumable(info: dict[str, Any], experiment: Experiment) -> None:
    require(
        info.get("data") == experiment.dataset.fingerprint,
        f"the samples in {experiment.settings.flat()['dataset']} have changed since this run started",
    )
    require(
        experiment.plan.rounds >= info["rounds"],
        f"a resumed run cannot be made shorter than its {info['rounds']} rounds (--rounds, --epochs)",
    )
