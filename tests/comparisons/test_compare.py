import csv
import io
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from made_up_runs import make_run

from fedsim.cli.compare import main
from fedsim.errors import BadInput

pytestmark = pytest.mark.usefixtures("in_scratch")


@pytest.fixture
def table(capsys):
    def read(*argv):
        assert main([*argv, "--format", "csv"]) == 0
        out, read.notes = capsys.readouterr()
        return list(csv.DictReader(io.StringIO(out)))

    return read


def settings_of(rows):
    return [tuple(row.values())[: list(row).index("n")] for row in rows]


def test_seeds_fold_into_the_mean_and_spread_of_the_last_round(table):
    finals = [60.0, 62.0, 67.0]
    for seed, final in enumerate(finals):
        make_run(f"runs/deep/er/{seed}", [99.0, final], seed=seed, workers=seed + 1, checkpoint_every=seed)
    (row,) = table("runs", "runs/deep", "runs/deep/er/0/metrics.csv")
    assert row["n"] == "3" and not table.notes
    assert float(row["test_acc_mean"]) == pytest.approx(statistics.mean(finals))
    assert float(row["test_acc_std"]) == pytest.approx(statistics.stdev(finals))


def test_csv_has_every_default_that_differs(table):
    for algo in ("sync", "fedavgm"):
        make_run(f"runs/{algo}", [50.0], algo=algo)
    assert list(table()[0])[:6] == ["algo", "tau", "weighting", "keep_momentum", "lr", "topology"]
    assert settings_of(table()) == [
        ("fedavgm", "8", "samples", "false", "0.02", "server"),
        ("sync", "1", "uniform", "true", "0.1", "ring"),
    ]


def test_an_algorithms_own_flag_is_a_column_if_it_differs_or_was_set(table):
    make_run("runs/a", [50.0], algo="fedavg")
    make_run("runs/b", [50.0], algo="fedprox")
    assert settings_of(table()) == [("fedavg",), ("fedprox",)]
    make_run("set/b", [50.0], algo="fedprox", mu=0.5)
    assert settings_of(table("runs/a", "set")) == [("fedavg", ""), ("fedprox", "0.5")]
    make_run("runs/c", [50.0], algo="fedadam")
    assert [row["server_lr"] for row in table()] == ["0.01", "1", "1"]


def test_a_default_that_follows_another_setting_is_shown_and_is_picked_with_it(table):
    make_run("runs/sgd", [50.0], val=60.0, optimizer="sgd")
    make_run("runs/adamw", [50.0], val=70.0, optimizer="adamw")
    assert settings_of(table()) == [("localsgd", "adamw", "0.001"), ("localsgd", "sgd", "0.1")]
    assert settings_of(table("--pick", "optimizer")) == [("localsgd", "adamw", "0.001")]


def test_runs_on_other_samples_under_one_name_are_not_seeds(table):
    for seed, digest in enumerate(["aaaa", "bbbb", "bbbb"]):
        make_run(f"runs/{seed}", [50.0], seed=seed, dataset="/my/data.npz", info={"data": digest})
    assert [(row["dataset_samples"], row["n"]) for row in table()] == [("aaaa", "1"), ("bbbb", "2")]
    assert "samples of /my/data.npz: aaaa as in runs/0, bbbb as in runs/1" in table.notes


def test_samples_that_a_setting_explains_get_no_column(table):
    make_run("runs/a", [50.0], info={"data": "aaaa"})
    make_run("runs/b", [50.0], train_samples=100, info={"data": "bbbb"})
    assert settings_of(table()) == [("localsgd", ""), ("localsgd", "100")]


@pytest.mark.parametrize("key", ["graph", "profiles", "aggregate"])
def test_runs_of_an_edited_file_are_not_seeds(table, key):
    for seed, digest in enumerate(["aaaa", "bbbb", "bbbb"]):
        make_run(f"runs/{seed}", [50.0], seed=seed, config={key: "/my/file"}, info={"code": {key: digest}})
    assert [(row[f"{key}_code"], row["n"]) for row in table()] == [("aaaa", "1"), ("bbbb", "2")]


@pytest.mark.parametrize("key", ["algo", "model", "dataset"])
def test_runs_of_edited_or_unrecorded_code_are_not_seeds(table, key):
    for seed, digest in enumerate(["aaaa", "bbbb", "bbbb", None, None]):
        info = {"code": {key: digest}} if digest else {"format": 1}
        make_run(f"runs/{seed}", [50.0], seed=seed, config={key: "/my/code.py:Mine"}, info=info)
    versions = [(row[f"{key}_code"], row["n"]) for row in table()]
    assert versions == [("aaaa", "1"), ("bbbb", "2"), ("unknown", "2")]
    assert "runs differ in the code of" in table.notes


@pytest.mark.parametrize("key", ["algo", "model", "dataset"])
def test_the_same_code_by_file_and_by_import_is_one_row(table, key):
    for seed, spec in enumerate(["/my/code.py:Mine", "code:Mine", "__main__:Mine", "code:Other"]):
        make_run(f"runs/{seed}", [50.0], seed=seed, config={key: spec}, info={"code": {key: "aaaa"}})
    assert [row["n"] for row in table()] == ["3", "1"]


def test_the_privacy_seed_is_a_seed(table):
    for index, dp_seed in enumerate([1, 2, 2]):
        make_run(f"runs/{index}", [50.0], config={"dp_seed": dp_seed})
    assert [row["n"] for row in table()] == ["2"]
    assert table.notes.count("left out") == 1


def test_personal_accuracy_has_a_column_of_its_own(table, capsys):
    make_run("runs/a", [40.0], algo="fedavg")
    make_run("runs/b", [41.0], algo="fedbn", extra={"personal_acc": 78.0})
    figures = [(row["test_acc_mean"], row["personal_acc_mean"]) for row in table()]
    assert figures == [("40.0", "40.0"), ("41.0", "78.0")]
    main(["--target", "70", "--no-plot"])
    assert capsys.readouterr().out.count("never") == 6


def test_picking_judges_all_rivals_by_one_column(table):
    for lr, val, personal_val in [(0.1, 40.0, 90.0), (0.2, 45.0, 80.0)]:
        personal = {"personal_acc": 70.0, "personal_val_acc": personal_val}
        make_run(f"runs/{lr}", [50.0], val=val, algo="fedbn", lr=lr, extra=personal)
    assert settings_of(table("--pick", "lr")) == [("fedbn", "0.1")]
    assert "by personal_val_acc" in table.notes
    make_run("runs/c", [50.0], val=60.0, algo="fedavg", lr=0.1)
    assert settings_of(table("--pick", "algo,lr")) == [("fedbn", "0.1")]
    assert settings_of(table("--pick", "algo,lr", "--metric", "test_acc")) == [("fedavg", "0.1")]


def test_a_personal_score_that_only_repeats_the_global_one_is_not_shown(capsys):
    make_run("runs/a", [40.0], algo="fedavg", extra={"personal_acc": 40.0})
    main(["--no-plot"])
    assert "personal" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"lr": 0.100001}, "lr"),
        ({"compress": "topk:0.1"}, "compress"),
        ({"alpha": 0.5}, "alpha"),
        ({"network": "wan"}, "network"),
        ({"config": {"momentum": 0.5}}, "momentum"),
        ({"config": {"from_a_later_version": 1}}, "from_a_later_version"),
        ({"info": {"precision": "bf16"}}, "precision"),
    ],
)
def test_different_maths_is_never_folded(table, change, key):
    make_run("runs/a", [50.0], algo="overlap", info={"precision": "fp32"})
    make_run("runs/b", [60.0], algo="overlap", seed=1, **change)
    first, second = table()
    assert first[key] != second[key] and first["n"] == second["n"] == "1"


def test_user_algorithms_of_one_name_stay_apart(table):
    for index, algo in enumerate(["/a/x.py:Mine", "/b/x.py:Mine", "/b/x.py:Other"]):
        make_run(f"runs/{index}", [50.0], config={"algo": algo})
    assert [row["algo"] for row in table()] == ["/a/x.py:Mine", "/b/x.py:Mine", "Other"]


def test_a_repeated_seed_counts_once(table):
    make_run("runs/a", [50.0])
    make_run("runs/b", [10.0], status="interrupted")
    assert [(row["n"], row["test_acc_mean"]) for row in table()] == [("1", "50.0")]
    assert "runs/b" in table.notes
    assert [row["run"] for row in table("--each")] == ["runs/a", "runs/b"]


def test_runs_that_did_not_finish_are_named_and_not_averaged(table):
    for seed, status in enumerate(["done", "diverged", "running"]):
        make_run(f"runs/{seed}", [70.0 - 20 * seed], status, seed=seed, info={"rounds": 8 if seed else 2})
    make_run("runs/failed", [], "failed", lr=1)
    make_run("runs/cut", [5.0], lr=2, info={"rounds": 8})
    mixed, failed, cut = table()
    assert (mixed["n"], mixed["test_acc_mean"]) == ("1", "70.0")
    assert mixed["status"] == "1 done, 1 diverged, 1 unfinished (killed: 30.00% at round 2 of 8)"
    assert (failed["n"], failed["test_acc_mean"], failed["status"]) == ("0", "", "failed")
    assert cut["status"].startswith("unfinished (incomplete")


def test_costs_to_a_target_are_those_of_its_first_evaluation(table, capsys):
    for seed, accuracies in enumerate([[10, 60, 50, 70], [10, 20, 30, 65], [10, 20, 30, 40]]):
        make_run(f"runs/{seed}", accuracies, seed=seed, network="2Mbps,0ms", topology="server")
    (row,) = table("--target", "60%")
    assert (row["reached"], float(row["round_to_target_mean"])) == ("2", 6)
    assert float(row["bytes_to_target_mean"]) == 6 * 4 * 500_000
    assert float(row["sim_s_to_target_mean"]) == pytest.approx(6 * (0.08 + 2))
    main(["--target", "60", "--no-plot"])
    assert "12.0 ± 5.7 MB (2 of 3)" in capsys.readouterr().out
    main(["--target", "99", "--no-plot"])
    assert capsys.readouterr().out.count("never") == 3


def test_picking_uses_validation_data_and_passes_over_divergence(table):
    for algo, best in (("localsgd", 0.1), ("overlap", 0.01)):
        for lr in (0.01, 0.1, 1.0):
            val = 90.0 if lr == 1 else 80.0 if lr == best else 70.0
            make_run(f"runs/{algo}{lr}", [100 - val], val=val, algo=algo, lr=lr)
        make_run(f"runs/{algo}-lost", [10.0], "diverged", algo=algo, lr=1.0, seed=1)
    picked = [(row["algo"], row["lr"]) for row in table("--pick", "LR")]
    assert picked == [("localsgd", "0.1"), ("overlap", "0.01")]
    assert table.notes.count("edge") == 1 and "lr=1 was passed over (diverged)" in table.notes


def test_picking_without_validation_data_is_refused():
    for lr in (0.1, 0.2):
        make_run(f"runs/{lr}", [50.0], lr=lr)
    with pytest.raises(BadInput, match="--val-fraction"):
        main(["--pick", "lr"])


def test_retiming_equals_a_run_on_that_network(table):
    new = {"network": "mobile", "topology": "server", "jitter": 0.3, "speed_spread": 0.5}
    for algo in ("sync", "localsgd", "overlap"):
        for seed in (0, 1):
            make_run(f"old/{algo}{seed}", [40.0, 50.0], algo=algo, seed=seed, step_time=0.5)
            make_run(f"new/{algo}{seed}", [40.0, 50.0], algo=algo, seed=seed, step_time=0.5, **new)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in new.items()]
    assert table("old", *flags) == table("new") != table("old")


def test_a_run_that_cannot_be_retimed_does_not_keep_its_old_time(table):
    make_run("runs/a", [50.0], lr=0.1)
    make_run("runs/b", [50.0], lr=0.2)
    trace = Path("runs/b/rounds.csv")
    trace.write_text(trace.read_text().replace("\n1,", "\n7,"))
    assert [bool(row["sim_s_mean"]) for row in table("--network", "wan")] == [True, False]
    with pytest.raises(BadInput, match="damaged"):
        main(["runs/b", "--network", "wan"])


def test_a_damaged_run_is_named_and_the_rest_are_compared(table):
    make_run("runs/a", [50.0])
    make_run("runs/b", [50.0], seed=1)
    Path("runs/b/config.toml").write_text("= no")
    Path("runs/notes.csv").write_text("what,when\n")
    assert table()[0]["n"] == "1" and "b/config.toml" in table.notes and "notes.csv" not in table.notes
    with pytest.raises(BadInput, match=r"config\.toml"):
        main(["runs/a", "runs/b"])


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("latex", r"=a\_b \& 5\% \textbackslash{}x\{\$\}\textbar{}\textless{}i\textgreater{} {[}2J &"),
        ("markdown", r"| =a_b \& 5% \\x{\$}\|\<i\> \[2J |"),
        ("csv", "\n'=a_b & 5%"),
        ("terminal", r"=a_b & 5% \x{$}|<i> [2J"),
    ],
)
def test_names_stay_text(capsys, form, expected):
    make_run("runs/a", [50.0], config={"algo": "=a_b & 5% \\x{$}|<i>\x1b[2J"})
    main(["--format", form, "--no-plot"])
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("nowhere", "no such file"),
        ("--target 0.7", "in percent"),
        ("--format latx", "Did you mean latex"),
        ("--plot a.doc", ".png"),
        ("--report runs", ".html"),
        ("--x tiem", "Did you mean time"),
        ("--x wall --plot a.png", "no run has"),
        ("--pick rate", "unknown setting"),
        ("--network 100", "with units"),
        ("--step-time fast", "number"),
    ],
)
def test_bad_arguments_are_refused_before_any_output(capsys, argv, message):
    make_run("runs/a", [50.0])
    with pytest.raises(BadInput, match=message):
        main(argv.split())
    assert not capsys.readouterr().out


def test_the_plain_command_prints_a_table_and_plots_without_torch():
    make_run("runs/a", [40.0, 50.0])
    code = (
        "import sys; from fedsim.cli.compare import main; main(['runs/']); sys.exit('torch' in sys.modules)"
    )
    out = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "50.00" in out and "plot: runs/compare.png" in out
    assert Path("runs/compare.png").read_bytes().startswith(b"\x89PNG")
