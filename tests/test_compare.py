import csv
import io
import shutil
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


def test_labels_leave_out_the_algorithms_own_defaults(table):
    for algo in ("sync", "overlap", "fedavgm", "feddyn"):
        for partition in ("dirichlet:0.5", "iid"):
            make_run(f"runs/{algo}{partition[0]}", [50.0], algo=algo, partition=partition)
    algos = {"fedavgm": "server", "feddyn": "server", "overlap": "ring", "sync": "ring"}
    expected = [(algo, split, algos[algo]) for split in ("iid", "dirichlet:0.5") for algo in algos]
    assert settings_of(table()) == expected
    assert "tau: 8 (fedavgm); 64 (feddyn); 2 (overlap); 1 (sync)\n" in table.notes
    assert "lr: 0.02 (fedavgm); 0.1 (feddyn, sync); 0.15 (overlap)\n" in table.notes
    assert "topology" not in table("--topology", "ring")[0]


def test_a_default_that_follows_another_setting_is_not_put_down_to_the_algorithm(table):
    for optimizer in ("sgd", "adamw"):
        make_run(f"runs/{optimizer}", [50.0], optimizer=optimizer)
    assert settings_of(table()) == [("localsgd", "adamw"), ("localsgd", "sgd")]
    assert "the defaults differ in lr\n" in table.notes


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_wide_latex_table_fits_the_page(capsys):
    for algo in ("fedavg", "overlap"):
        for seed in (0, 1):
            make_run(f"runs/{algo}{seed}", [40.0, 50.0 + seed], val=50.0, algo=algo, seed=seed)
    main(["--format", "latex", "--target", "45"])
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        + capsys.readouterr().out
        + r"\end{document}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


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
    assert settings_of(table("--pick", "LR")) == [("localsgd", "0.1"), ("overlap", "0.01")]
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
