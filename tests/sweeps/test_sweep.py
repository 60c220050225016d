"""`fedsim sweep`, and `fedsim compare` on the folders of real runs."""

import contextlib
import csv
import io
import json
import os
import shutil
import signal
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tomli_w
import torch
from running import (
    PATIENCE,
    SABOTEUR,
    alive,
    assert_same_run,
    command,
    contents,
    info,
    rows,
    until,
    weights,
    write_blobs,
)

import fedsim
from fedsim.cli.main import main
from fedsim.cli.parser import read_lists
from fedsim.experiment.placement import Share
from fedsim.launch.launch import RunOutcome
from fedsim.process.heartbeat import STOP_SIGNALS
from fedsim.runs.folder import RunFolder
from fedsim.runs.run import Run
from fedsim.settings import algorithms
from fedsim.sweeps import pool, preflight, request
from fedsim.sweeps.folder import SweepFolder

SMALL = "--dataset blobs.npz --model linear --rounds 4 --batch-size 8 --device cpu --workers 1 --jobs 2"


@pytest.fixture(autouse=True)
def blobs(in_scratch, tmp_path):
    write_blobs(tmp_path / "blobs.npz")


def points(*words):
    return request.read(read_lists(list(words)))[1]


def labels(flags):
    return [point.label for point in points(*flags.split())]


def run_sweep(flags):
    return main(["sweep", *SMALL.split(), *flags.split()])


def folders(out="runs/sweep"):
    return {path.name: path for path in Path(out).iterdir() if path.is_dir()}


def table(capsys, flags):
    capsys.readouterr()
    assert main(["compare", *flags.split(), "--format", "csv"]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_an_algorithms_flags_multiply_only_its_own_runs():
    assert labels("--algo fedavg fedprox overlap --mu 0.1 1 --overlap.cp 2,4 --seed 0 1") == [
        f"{run} seed={seed}"
        for seed in (0, 1)
        for run in ("fedavg", "fedprox mu=0.1", "fedprox mu=1", "overlap tau=2", "overlap tau=4")
    ]


def test_values_with_spaces_commas_and_two_spellings():
    assert labels("--lr 0.1 1e-1 --cohort none 2") == [
        "localsgd lr=0.1 cohort=none",
        "localsgd lr=0.1 cohort=2",
    ]
    assert labels("--network 1Mbps,2ms wan") == ["localsgd network=1Mbps,2ms", "localsgd network=wan"]
    found = points("--schedule", "1", "0.1", "2", "0.5", "cosine", "3 0.1")
    assert [point.settings.rate.schedule for point in found] == ["1 0.1 2 0.5", "cosine", "3 0.1"]


def test_flags_win_over_a_config_and_tables_over_its_top():
    Path("grid.toml").write_text(
        'algo = ["fedprox", "overlap"]\nlr = [0.1, 0.2]\nmu = 0.5\nepochs = [1, 2]\nschedule = [1, 0.1]\n'
        "nesterov = [true, false]\n[overlap]\nlr = 0.3\nalpha = [0.2, 0.4]\n"
    )
    found = [
        point.settings.flat()
        for point in points(*["--config", "grid.toml", "--rounds", "3", "--no-nesterov"])
    ]
    assert [(run["lr"], run.get("mu"), run.get("alpha")) for run in found] == [
        *((0.1, 0.5, None), (0.2, 0.5, None)),
        *((0.3, None, 0.2), (0.3, None, 0.4)),
    ]
    assert {(run["rounds"], run["nesterov"], run["schedule"]) for run in found} == {(3, False, "1 0.1")}
    assert labels("--config grid.toml --algo fedavg --epochs 1 --nesterov --lr 1 2") == [
        "fedavg lr=1",
        "fedavg lr=2",
    ]
    assert {point.settings.rate.lr for point in points("--config", "grid.toml", "--lr", "7")} == {7}


def test_by_default_every_algorithm_but_sync_does_the_same_local_work():
    work = {}
    for point in points("--algo", *algorithms.shipped()):
        rounds = point.settings.rounds
        work[point.label] = (rounds.tau, rounds.local_epochs, rounds.batch_size, rounds.epochs, rounds.rounds)
    assert [name for name in work if work[name] != work["localsgd"]] == ["sync"]


@pytest.mark.parametrize("config", ["all-algorithms", "all-algorithms-full"])
def test_the_benchmark_gives_every_algorithm_the_same_local_work(config):
    one_of_each = points("--config", config, "--seed", "0", "--partition", "iid", "--lr", "0.1")
    runs = [point.settings.flat() for point in one_of_each]
    assert {run["algo"] for run in runs} == set(algorithms.shipped())
    work = {(run["epochs"] + (run.get("finetune") or 0), run["batch_size"], run["clients"]) for run in runs}
    assert len(work) == 1
    steps = {run["tau"] * (1 + run.get("head_epochs", 0)) for run in runs if run["algo"] != "sync"}
    assert len(steps) == 1


def test_the_shipped_study(capsys):
    runs = {
        (run["algo"], run["partition"] == "iid", run["seed"])
        for run in (p.settings.flat() for p in points("--config", "study"))
    }
    algos = ("sync", "localsgd", "overlap", "easgd", "cocod")
    assert runs >= {(algo, iid, seed) for algo in algos for iid in (True, False) for seed in (0, 1)}
    assert main(["run", "--config", "study"]) == 2
    assert "fedsim sweep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--lr 0.1 -1", "lr=-1: --lr must be above 0"),
        ("--algo fedavg localsgd --mu 0.1", "belongs to fedprox"),
        ("--overlap.alpha 0.5", "not among the sweep's algorithms"),
        ("--lrr 1 2", "Did you mean --lr"),
        ("--lr", "needs a value"),
        ("--algo", "--algo takes"),
        ("--jobs 0", "above 0"),
        ("--out a b", "one --out"),
        ("--out blobs.npz", "is a file"),
        ("--name ../a", "outside runs/"),
        ("--resume runs", "same command"),
        ("--tau 1 --cp 2", "twice"),
        ("--seed {0} --tau {0}".format(" ".join(map(str, range(1, 102)))), "10,201 runs"),
        ("--clients 4 1000", "clients=1000"),
        ("--model linear lenet", "model=lenet"),
    ],
    ids=lambda text: text[:24],
)
def test_one_bad_run_stops_the_sweep_before_any_starts(flags, reason, capsys):
    assert run_sweep(flags) == 2
    assert reason in capsys.readouterr().err and not Path("runs").exists()


def test_a_dry_run_shows_the_plan_and_writes_nothing(capsys):
    assert run_sweep("--tau 1 2 --dry-run --no-quiet") == 0
    assert "localsgd_tau=2  run" in capsys.readouterr().out and not Path("runs").exists()


def test_earlier_runs_are_known_by_their_settings_and_samples(capsys):
    assert run_sweep("--lr 0.1") == 0
    first = folders()["localsgd"]
    before = contents(first)
    assert run_sweep("--lr 0.1 0.2 --timeout 200") == 0
    assert folders().keys() == {"localsgd", "localsgd_lr=0.2"}
    assert run_sweep("--lr 0.1 --warmup-epochs 0") == run_sweep("--lr 0.1") == 0
    assert folders().keys() == {"localsgd", "localsgd_lr=0.2", "localsgd_2"}
    write_blobs(Path("blobs.npz"), shift=1.0)
    assert run_sweep("--lr 0.1") == 0
    assert len(folders()) == 4 and contents(first) == before


MINE = """
from fedsim import Algorithm
from gains import GAIN

class Mine(Algorithm):
    def update(self, server, mean):
        server.x += GAIN * mean["delta"]
"""


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("mine.py").write_text(MINE)
    Path("gains.py").write_text("GAIN = 1")


def planned(flags):
    """What the sweep would do with each folder."""
    settings, found = request.read(read_lists([*SMALL.split(), *flags.split()]))
    return {entry.folder.name: entry.status for entry in SweepFolder(settings.folder).plan(found)}


def rewrite(folder, config, absent=()):
    """Make a run look like one that an older fedsim stored."""
    values = tomllib.loads((folder / "config.toml").read_text()) | config
    (folder / "config.toml").write_text(tomli_w.dumps({k: v for k, v in values.items() if k not in absent}))
    (folder / "run.json").write_text(json.dumps({k: v for k, v in info(folder).items() if k not in absent}))


def test_runs_of_edited_or_unrecorded_code_are_not_taken_as_done(mine, capsys):
    assert run_sweep("--algo mine.py") == 0
    Path("mine.py").write_text(f"# A comment.{MINE}")
    assert planned("--algo mine.py") == {"mine": "done"}
    Path("gains.py").write_text("GAIN = 0")
    assert run_sweep("--algo mine.py") == 0
    assert "mine is not known to have this code" in capsys.readouterr().out
    assert not torch.equal(weights(folders()["mine_2"]), weights(folders()["mine"]))
    Path("gains.py").write_text("GAIN = 1")
    assert planned("--algo mine.py") == {"mine": "done"}
    rewrite(folders()["mine"], {}, absent=["code"])
    assert planned("--algo mine.py") == {"mine_3": "new"}


def test_an_edit_during_a_sweep_changes_none_of_its_runs(mine, monkeypatch):
    def edit_and_launch(*arguments):
        Path("gains.py").write_text("GAIN = 0")
        Path("mine.py").write_text("half a thought")
        return launch(*arguments)

    launch = pool.launch
    monkeypatch.setattr(pool, "launch", edit_and_launch)
    assert run_sweep("--algo mine.py localsgd --engine plain") == 0
    torch.testing.assert_close(weights(folders()["mine"]), weights(folders()["localsgd"]))
    Path("mine.py").write_text(MINE)
    Path("gains.py").write_text("GAIN = 1")
    assert planned("--algo mine.py") == {"mine": "done"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("finished")):
        write_blobs(Path("blobs.npz"))
        assert run_sweep("--algo overlap") == 0
        return folders()["overlap"].absolute()


@pytest.fixture
def earlier(finished):
    folder = shutil.copytree(finished, Path("runs/sweep/overlap"))
    rewrite(folder, {"dataset": os.path.abspath("blobs.npz")})
    return folder


@pytest.mark.parametrize(
    ("config", "absent", "status"),
    [
        ({}, ["code"], "done"),
        ({}, ["normalize", "dp_delta"], "done"),
        ({"tau": 3}, [], "new"),
        ({"lr": 0.123}, [], "new"),
        ({"clip_grad": 7.0}, [], "new"),
        ({"local_epochs": 1}, ["tau"], "new"),
    ],
)
def test_a_run_of_an_older_fedsim_counts_only_if_it_had_todays_defaults(earlier, config, absent, status):
    rewrite(earlier, config, absent)
    assert list(planned("--algo overlap").values()) == [status]


def test_a_private_run_counts_only_if_its_noise_was_secret(earlier):
    private = "--algo localsgd --dp-clip 1 --dp-noise 0"
    (point,) = points(*SMALL.split(), *private.split())
    (earlier / "config.toml").write_text(tomli_w.dumps(point.settings.flat()))
    assert planned(private) == {"overlap": "done"}
    rewrite(earlier, {}, absent=["code"])
    assert planned(private) == {"localsgd": "new"}


def test_it_waits_for_a_run_that_another_process_has(earlier, monkeypatch, capsys):
    other = RunFolder.reopen(earlier)
    other.update_info(status="running")
    look_up = SweepFolder.look_up

    def look_up_and_let_it_finish(folder, point):
        found = look_up(folder, point)
        if found.status == "running":
            other.update_info(status="done")
            other.release()
        return found

    monkeypatch.setattr(SweepFolder, "look_up", look_up_and_let_it_finish)
    monkeypatch.setattr(pool, "launch", lambda *_: pytest.fail("it was started again"))
    assert run_sweep("--algo overlap") == 0
    said = capsys.readouterr()
    assert "wait (running" in said.out and "1 done" in said.out and not said.err


def test_sweeps_on_one_folder_share_the_work(monkeypatch, capsys):
    """They have one name for different runs, and different names for the same run."""
    launched = []
    both_at_work = threading.Barrier(2, timeout=PATIENCE)

    def counted_launch(*arguments):
        launched.append(threading.get_ident())
        if len(launched) <= 2:
            both_at_work.wait()
        return launch(*arguments)

    launch = pool.launch
    monkeypatch.setattr(pool, "launch", counted_launch)
    sweeps = ["--seed 0 1 --lr 0.1", "--seed 0 1 --lr 0.1 0.2", "--seed 0 1 --lr 0.2"]
    with ThreadPoolExecutor(len(sweeps)) as threads:
        statuses = list(threads.map(run_sweep, [f"{flags} --jobs 1 --quiet" for flags in sweeps]))
    assert statuses == [0, 0, 0] and not capsys.readouterr().err
    runs = [Run(path) for path in Path("runs/sweep").iterdir()]
    assert len(launched) == 4 and len(set(launched)) > 1
    assert sorted((run.config["lr"], run.config["seed"], run.status) for run in runs) == [
        (lr, seed, "done") for lr in (0.1, 0.2) for seed in (0, 1)
    ]


def test_runs_side_by_side_get_the_same_samples_from_a_random_data_function():
    Path("drawn.py").write_text(
        "import time, torch\n"
        "def data():\n"
        "    x = torch.cat([time.sleep(0.01) or torch.randn(4, 5) for _ in range(30)])\n"
        "    y = (x[:, 0] > 0).long()\n"
        "    return (x[:90], y[:90]), (x[90:], y[90:])\n"
    )
    assert run_sweep("--dataset drawn.py:data --seed 0 1") == 0
    assert planned("--dataset drawn.py:data --seed 0 1") == dict.fromkeys(folders(), "done")


def test_it_goes_past_diverged_and_failed_runs_and_then_resumes_the_failed(monkeypatch, capsys):
    flags = f"--algo {SABOTEUR}:Saboteur localsgd --localsgd.lr 1e38 0.1 --checkpoint-every 0 --jobs 1"
    monkeypatch.setenv("TROUBLE", "raise 2 0")
    assert run_sweep(flags) == 1
    said = capsys.readouterr()
    assert "the saboteur struck" in said.err and "1 diverged, 1 done, 1 failed" in said.out
    monkeypatch.delenv("TROUBLE")
    diverged = contents(folders()["localsgd_lr=1e+38"])
    assert run_sweep(flags) == 1
    said = capsys.readouterr().out
    assert "resume (failed)" in said and "1 diverged, 2 done" in said
    assert contents(folders()["localsgd_lr=1e+38"]) == diverged
    small = {"dataset": "blobs.npz", "model": "linear", "rounds": 4, "batch_size": 8, "workers": 1}
    alone = fedsim.run(algo=f"{SABOTEUR}:Saboteur", **small, device="cpu", quiet=True)
    assert_same_run(folders()["saboteur"], alone.path)


@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
def test_every_stop_signal_reaches_the_run_under_way_and_starts_no_other(number, monkeypatch, capsys):
    def signalled_launch(given, share, stop):
        signal.pthread_kill(threading.main_thread().ident, number)
        assert stop.wait(PATIENCE)
        return RunOutcome(given["out"], "interrupted", "")

    monkeypatch.setattr(pool, "launch", signalled_launch)
    monkeypatch.setattr(preflight, "try_all", lambda points: [])
    assert run_sweep("--seed 0 1 --jobs 1") == 130
    assert "1 interrupted, 1 new" in capsys.readouterr().err


def test_ctrl_c_leaves_no_process_and_the_same_command_goes_on():
    flags = f"--algo {SABOTEUR}:Saboteur --seed 0 1 2 --tau 100 --eval-every 1"
    script = (
        "import sys; from fedsim.cli.main import main; s = main(); print('torch' in sys.modules); exit(s)"
    )
    with command(
        "-c", script, "sweep", *SMALL.split(), *flags.split(), env={"TROUBLE": "slow 1 0"}
    ) as process:
        until(lambda: all(rows(f"runs/sweep/saboteur_seed={seed}") for seed in (0, 1)))
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        out, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 130 and out.endswith("False\n")
    assert errors == "fedsim: interrupted (2 interrupted, 1 new); the same command goes on from here\n"
    until(lambda: not alive(family))
    assert run_sweep(flags) == run_sweep(f"{flags} --name whole") == 0
    assert len(folders()) == 3
    for name, folder in folders().items():
        assert_same_run(folder, folders("runs/whole")[name])


@pytest.mark.parametrize(("jobs", "gpus"), [(2, [[0, 2], [1, 3]]), (6, [[0], [1], [2], [3], [0], [1]])])
def test_runs_side_by_side_take_the_gpus_in_turn(jobs, gpus):
    assert [Share(index, jobs).of([0, 1, 2, 3], 12) for index in range(jobs)] == [
        (own, 12 // jobs) for own in gpus
    ]


def test_re_timing_equals_training_on_that_network(capsys):
    grid = (
        "--algo postlocal overlap fedavg --switch-epoch 1 --fedavg.client-dropout 0.5 --fedavg.compress topk"
    )
    network = "--network 1Mbps,30ms --step-time 0.003 --speed-spread 0.4 --jitter 0.3 --topology ring"
    assert (
        run_sweep(f"{grid} --seed 3 --name fast") == run_sweep(f"{grid} --seed 3 {network} --name slow") == 0
    )
    slow = table(capsys, "runs/slow --target 40")
    assert table(capsys, f"runs/fast --target 40 {network}") == slow != table(capsys, "runs/fast --target 40")
    assert len(slow) == 3


def test_seeds_are_folded_though_their_default_warmups_differ(capsys):
    assert run_sweep("--partition quantity:0.2 --batch-size 64 --tau 2 --seed 0 1 2") == 0
    assert len({Run(folder).config["warmup_epochs"] for folder in folders().values()}) > 1
    assert "worst" not in capsys.readouterr().out
    assert main(["compare", "runs", "--per-client", "--no-plot"]) == 0
    assert "worst" in capsys.readouterr().out
    assert run_sweep("--partition quantity:0.2 --batch-size 64 --tau 2 --warmup-epochs 0") == 0
    assert [row["n"] for row in table(capsys, "runs")] == ["1", "3"]


def test_compare_picks_and_reports_on_a_real_sweep(capsys):
    assert run_sweep("--lr 1e-6 0.1 1e38 --seed 0 1 --val-fraction 0.2 --quiet") == 1
    assert not capsys.readouterr().out
    (row,) = table(capsys, "runs/sweep --pick lr --report report.html")
    best = [folders()[f"localsgd_lr=0.1_seed={seed}"] for seed in (0, 1)]
    assert (row["lr"], row["n"]) == ("0.1", "2") and all(info(run)["status"] == "done" for run in best)
    mean = sum(float(rows(run)[-1]["test_acc"]) for run in best) / 2
    assert float(row["test_acc_mean"]) == pytest.approx(mean)
    assert f"{mean:.2f}" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "first", "alike", "other"),
    [
        ("--algo dpsgd --clients 3 --graph", "0 1\n1 2\n", "# a chain\n2,1\n0,1\n", "0 1\n0 2\n"),
        ("--profiles", "speed\n1\n2\n", "Speed\r\n1.0\r\n2.0\r\n", "speed\n1\n4\n"),
    ],
    ids=["graph", "profiles"],
)
def test_a_run_is_due_again_when_a_file_that_it_names_means_something_else(flags, first, alike, other):
    flags += " file.csv"
    Path("file.csv").write_text(first)
    assert run_sweep(flags) == 0
    for text, status in ((alike, "done"), (other, "new")):
        Path("file.csv").write_text(text)
        (entry,) = SweepFolder(Path("runs/sweep")).plan(points(*SMALL.split(), *flags.split()))
        assert entry.status == status


def test_a_run_is_timed_by_edited_profiles_only_if_they_are_named_again():
    Path("speeds.csv").write_text("speed\n1\n")
    assert run_sweep("--profiles speeds.csv --tau 2") == 0
    before = fedsim.compare("runs").table.sim_s_mean[0]
    Path("speeds.csv").write_text("speed\n0.5\n")
    with pytest.raises(fedsim.BadInput, match=r"speeds\.csv has changed since"):
        fedsim.compare("runs", network="wan")
    # Each of the 8 steps takes 0.01 seconds more.
    assert fedsim.compare("runs", profiles="speeds.csv").table.sim_s_mean[0] == pytest.approx(before + 0.08)


def test_each_run_has_the_digest_of_its_own_rule_and_a_list_of_weights_is_one_value():
    Path("rule.py").write_text("def aggregate(messages, weights): return weights @ messages")
    digests = [set(point.settings.code.digests) for point in points("--aggregate", "mean", "rule.py")]
    assert digests == [set(), {"aggregate"}]
    assert len(points("--class-weights", "1,5")) == 1


def test_an_algorithms_own_flag_named_pick_stays_its_own():
    Path("picky.py").write_text("import fedsim\nclass Picky(fedsim.Algorithm):\n    pick: int = 0")
    assert labels("--algo picky.py --pick 1 2") == ["picky pick=1", "picky pick=2"]
