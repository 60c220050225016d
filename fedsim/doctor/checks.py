"""The doctor's checks, in order. Each goes on with whatever the earlier ones found to work."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from fedsim.doctor import advice, probes, surroundings, training
from fedsim.doctor.advice import Finding
from fedsim.doctor.isolation import Answer, ask, variables
from fedsim.errors import RunFailed
from fedsim.launch.launch import scratch_folder
from fedsim.process import children

SLOW_CHECK = 3
"""Importing torch and training get so many times the limit, as they load large libraries from disk."""
_CPU_WORKERS = 2
_SLOW_LINK = 0.5e9
"""Bytes a second. Even the narrowest PCIe slot that GPUs are put in carries more."""
_MOST_LINES = 6
_REPORT_IT = "Please report it, with this output."
_MORE_TIME = "If the machine is only slow or busy, raise --timeout."


@dataclass(frozen=True)
class Route:
    """A way for workers to sum their models."""

    backend: str
    devices: list[str]

    @property
    def on_gpus(self) -> bool:
        return self.devices[0] != "cpu"

    def __str__(self) -> str:
        count = len(self.devices)
        kind = "GPU" if self.on_gpus else "CPU worker"
        return f"{'NCCL' if self.backend == 'nccl' else 'Gloo'} on {count} {kind}{'s' if count > 1 else ''}"


class Doctor:
    """Examines the machine, and hands each finding to `report` as it is made."""

    def __init__(self, seconds: float, report: Callable[[Finding], None]) -> None:
        """`seconds` is the limit of one check."""
        self._seconds = seconds
        self._report = report
        # The variables that mended one check stay set for the later ones.
        self._cures = ExitStack()

    def examine(self) -> None:
        with self._cures:
            build = self._check_torch()
            if build is None:
                return
            gpus = self._check_gpus(self._count_gpus(build))
            # Workers take their decisions over Gloo whatever their back end, so no group works without it.
            on_cpus = Route("gloo", ["cpu"] * _CPU_WORKERS)
            if self._check_gloo(on_cpus):
                on_gpus = self._find_gpu_route(gpus) if gpus else None
                self._check_training(on_gpus or on_cpus)

    def _check_torch(self) -> probes.Build | None:
        children.warm_up()
        (answer,) = ask([probes.read_build], SLOW_CHECK * self._seconds)
        if answer.error:
            way_out = f'See what `python -c "import torch"` says, and reinstall torch; {advice.CHOOSE_TORCH}.'
            self._fail("torch cannot be imported", [answer], way_out)
            return None
        build = answer.value
        libraries = f"CUDA {build.cuda}, NCCL {build.nccl or 'missing'}" if build.cuda else "CPU only"
        self._report(Finding("ok", f"torch {build.torch} ({libraries})"))
        return build

    def _count_gpus(self, build: probes.Build) -> int:
        # The shorter limit lets the probe end nvidia-smi before it is ended itself.
        read_driver = partial(probes.read_driver, 0.9 * self._seconds)
        driver_answer, cuda_answer = ask([read_driver, probes.count_gpus], self._seconds)
        driver = driver_answer.value or probes.Driver(complaint=driver_answer.error or "")
        if driver.cards:
            supported = ", for CUDA up to {}.{}".format(*driver.cuda) if driver.cuda else ""
            heading = "nvidia-smi: index, name, driver, compute mode"
            self._report(Finding("ok", f"NVIDIA driver{supported}", [heading, *driver.cards]))
        if cuda_answer.error:
            self._fail("CUDA does not start", [cuda_answer], advice.STUCK_DRIVER)
            return 0
        visible = cuda_answer.value
        if not visible.count:
            selection = os.environ.get("CUDA_VISIBLE_DEVICES")
            self._report(advice.why_no_gpu(build, driver, visible.complaint, selection))
        return visible.count

    def _check_gpus(self, count: int) -> int:
        """Returns how many work. The others are hidden from then on."""
        answers = ask([partial(probes.try_gpu, index) for index in range(count)], self._seconds)
        good = [index for index, answer in enumerate(answers) if answer.finished]
        selection = advice.select(good, os.environ.get("CUDA_VISIBLE_DEVICES"))
        for index, answer in enumerate(answers):
            if answer.error:
                way_out = advice.way_around_gpu(answer.error, answer.hung, selection)
                self._fail(f"GPU {index}", [answer], way_out)
            else:
                self._report(Finding("ok", f"GPU {index}: {answer.value}"))
        if len(good) < count:
            self._cures.enter_context(variables({"CUDA_VISIBLE_DEVICES": selection}))
        return len(good)

    def _check_gloo(self, route: Route) -> bool:
        answers = self._sum(route)
        if _all_finished(answers):
            self._report(_bandwidth(route, answers))
            return True
        if route.on_gpus:
            way_out = f"Use one GPU, with --workers 1. {_REPORT_IT}"
        elif "GLOO_SOCKET_IFNAME" in os.environ:
            way_out = "Unset GLOO_SOCKET_IFNAME, or set it to an interface that `ip link` shows as up."
        else:
            way_out = "Workers meet on the loopback interface: bring it up, and let it through the firewall."
        self._fail(str(route), answers, way_out)
        return False

    def _find_gpu_route(self, gpus: int) -> Route | None:
        """NCCL as it is, or with fewer transports, or else Gloo."""
        nccl = Route("nccl", [f"cuda:{index}" for index in range(gpus)])
        shm = surroundings.free_shm()
        if gpus > 1 and shm is not None and shm < advice.SMALL_SHM:
            summary = f"/dev/shm has only {shm / 2**20:,.0f} MiB free, and NCCL may need more"
            self._report(Finding("note", summary, [], advice.ENLARGE_SHM))
        answers = self._sum(nccl)
        if _all_finished(answers):
            self._report(_bandwidth(nccl, answers))
            return nccl
        self._fail(str(nccl), answers)

        symptoms = " ".join(f"{answer.error} {answer.output}" for answer in answers)
        # A group of one uses no transport, so there is none to take away.
        for cure in advice.nccl_retries(symptoms, os.environ) if gpus > 1 else []:
            answers = self._sum(nccl, cure)
            label = f"{nccl} with {advice.spell(cure)}"
            if _all_finished(answers):
                self._report(replace(_bandwidth(nccl, answers, label), way_out=advice.way_around_nccl(cure)))
                self._cures.enter_context(variables(cure))
                return nccl
            self._fail(label, answers)

        gloo = replace(nccl, backend="gloo")
        if not self._check_gloo(gloo):
            return None
        way_out = "Run with --backend gloo. NCCL_DEBUG=INFO makes NCCL say more here, for a bug report."
        if gpus == 1:
            way_out = f"A run on this GPU alone needs no NCCL. Over several machines: {way_out}"
        self._report(Finding("note", "NCCL does not work here, and Gloo does", [], way_out))
        return gloo

    def _sum(self, route: Route, cure: Mapping[str, str] | None = None) -> list[Answer]:
        ranks = range(len(route.devices))
        members = [partial(probes.sum_in_group, route.backend, route.devices, rank) for rank in ranks]
        # By default NCCL keeps the cause of an error to itself.
        with variables({"NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"), **(cure or {})}):
            return ask(members, self._seconds, as_group=True)

    def _check_training(self, route: Route) -> None:
        with scratch_folder() as scratch:
            exercise = training.Exercise(len(route.devices), scratch, SLOW_CHECK * self._seconds)
            try:
                expected = exercise.train("expected", device="cpu", workers=1, engine="plain")
            except RunFailed as error:
                self._report(_training_failure("training on one CPU worker", error, _REPORT_IT))
                return
            # The CPU's tuned engine would first compile its kernels, which says nothing about the group.
            for engine in ("auto", "plain") if route.on_gpus else ("plain",):
                if not self._train(exercise, expected, route, engine):
                    return

    def _train(
        self, exercise: training.Exercise, expected: training.Trained, route: Route, engine: str
    ) -> bool:
        """Returns whether the engine may be at fault, so that another is worth trying."""
        is_retry = route.on_gpus and engine == "plain"
        # A lone worker forms no process group.
        is_alone = len(route.devices) == 1
        label = "training on 1 GPU" if is_alone else f"training over {route}"
        if is_retry:
            label += " with --engine plain"
        placement = {"backend": route.backend, "workers": len(route.devices), "engine": engine}
        try:
            found = exercise.train(engine, device="cuda" if route.on_gpus else "cpu", **placement)
            error = exercise.error(found, expected)
        except RunFailed as failure:
            other = "--backend gloo" if route.backend == "nccl" else "--workers 1"
            way_out = _REPORT_IT if is_alone else f"Try {other}. {_REPORT_IT}"
            self._report(_training_failure(label, failure, way_out))
            return not isinstance(failure, training.Hung)

        gap = f"the weights differ by {error:.1e} of their change, and the limit is {training.MOST_ERROR}"
        if not error <= training.MOST_ERROR:
            way_out = f"Do not trust this set-up's results; --device cpu --workers 1 is safe. {_REPORT_IT}"
            self._report(Finding("FAILED", f"{label} differs from one CPU worker", [gap], way_out))
            return True
        way_out = "Run with --engine plain." if is_retry else ""
        self._report(Finding("ok", f"{label} agrees with one CPU worker", [gap], way_out))
        if route.on_gpus and not is_retry:
            self._report(_graphs(found))
        return False

    def _fail(self, what: str, answers: list[Answer], way_out: str = "") -> None:
        failed = next(answer for answer in answers if answer.error)
        evidence = (failed.error or "").splitlines()[:_MOST_LINES]
        evidence += failed.output.splitlines()[-_MOST_LINES:]
        if failed.hung:
            stages = ", ".join(dict.fromkeys(answer.stage for answer in answers if answer.hung))
            summary = f"{what}: hangs while {stages}"
            evidence[0] += f". {_MORE_TIME}"
        else:
            summary = f"{what}: fails while {failed.stage}"
        self._report(Finding("FAILED", summary, evidence, way_out))


def _all_finished(answers: list[Answer]) -> bool:
    return all(answer.finished for answer in answers)


def _bandwidth(route: Route, answers: list[Answer], label: str = "") -> Finding:
    summary = f"{label or route}: the all-reduce is right"
    if len(answers) == 1:
        return Finding("ok", f"{summary}; one GPU has no link to measure")
    seconds = max(answer.value for answer in answers)
    rate = probes.SUM_BYTES / seconds
    summary += f", {probes.SUM_BYTES // 2**20} MiB in {seconds * 1000:,.2f} ms ({rate / 1e9:.2f} GB/s)"
    if route.backend == "nccl" and rate < _SLOW_LINK and not label:
        way_out = "If the GPUs are idle, compare this slow rate with `NCCL_P2P_DISABLE=1 fedsim doctor`."
        return Finding("note", summary, [], way_out)
    return Finding("ok", summary)


def _training_failure(label: str, error: RunFailed, way_out: str) -> Finding:
    if isinstance(error, training.Hung):
        return Finding("FAILED", f"{label}: hangs", [f"{error}. {_MORE_TIME}"], way_out)
    return Finding("FAILED", f"{label}: fails", str(error).splitlines()[:_MOST_LINES], way_out)


def _graphs(trained: training.Trained) -> Finding:
    info = trained.run.info
    summary = "CUDA graphs: {replayed} of {taken} steps were replayed".format(**info["steps"])
    # All steps have one shape, so only the first few may be eager.
    if 2 * info["steps"]["replayed"] > info["steps"]["taken"]:
        return Finding("ok", f"{summary}, on the {info['engine']} engine")
    way_out = f"Results are right, but runs are slower than they should be. {_REPORT_IT}"
    return Finding("FAILED", summary, trained.notes, way_out)
