"""Tables for people: their layout, names, bold figures and footnotes."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from made_up_runs import make_run

import fedsim
from fedsim.cli.compare import main
from fedsim.comparisons.names import FAMILIES, PAPERS_NAMES, family_of
from fedsim.comparisons.text import for_latex
from fedsim.errors import BadInput
from fedsim.settings import algorithms

pytestmark = pytest.mark.usefixtures("in_scratch")

SKEWED = "dirichlet:0.1"
SCORES = {("fedavg", "iid"): 80, ("fedavg", SKEWED): 60, ("scaffold", "iid"): 78, ("scaffold", SKEWED): 70}


def make_study():
    for (algo, partition), score in SCORES.items():
        for seed in (0, 1):
            flags = {"algo": algo, "partition": partition, "seed": seed}
            make_run(
                f"runs/{algo}{score}{seed}",
                [50.0, score + 2.0 * seed],
                val=70.0,
                lr=0.1,
                extra={"lr": 0},
                **flags,
            )
            if not seed:
                make_run(f"runs/{algo}{score}", [99.0, 99.0], val=60.0, lr=0.3, **flags)


def cells(**keywords):
    """The Markdown table's rows, and then its footnotes."""
    table, _, footnotes = fedsim.compare(**keywords).to_markdown().partition("\n\n")
    header, _, *rows = table.splitlines()
    return [[cell.strip() for cell in row.strip("|").split(" | ")] for row in (header, *rows)], footnotes


def test_algorithms_against_partitions():
    make_study()
    rows, footnotes = cells(pick="lr", across="partition", decimals=1, names={"acc": "Top-1"})
    assert rows == [
        ["algorithm", "IID: Top-1", "IID: lr", "Dirichlet(0.1): Top-1", "Dirichlet(0.1): lr"],
        ["FedAvg", "**81.0 ± 1.4**", "0.1", "61.0 ± 1.4", "0.1"],
        ["SCAFFOLD", "79.0 ± 1.4", "0.1", "**71.0 ± 1.4**", "0.1"],
    ]
    assert footnotes == "Mean ± standard deviation over 2 seeds.\n"


def test_the_command_takes_the_same_choices_as_the_call(capsys):
    make_study()
    names = "scaffold=Ours, tuned,dirichlet:0.1=α=0.1"
    flags = f"--pick lr --across algo --show acc --where algo=SCAFFOLD,fedavg --where partition={SKEWED},iid"
    main([*flags.split(), "--names", names, "--format", "latex"])
    results = fedsim.compare(
        pick=["lr"],
        across="algo",
        show=["acc"],
        where={"algo": ["scaffold", "fedavg"], "partition": [SKEWED, "iid"]},
        names={"scaffold": "Ours, tuned", SKEWED: "α=0.1"},
    )
    text = capsys.readouterr().out
    assert text == results.to_latex()
    assert re.search(r"Ours, tuned +& +FedAvg.*\\alpha\$=0.1 +& +\\textbf\{71.00.*IID", text, re.DOTALL)


def test_bold_is_for_the_best_of_those_with_the_same_problem_and_no_diverged_seed():
    make_study()
    make_run("runs/pooled", [99.0], partition="iid", lr=0.1, config={"algo": "central"})
    make_run("runs/lucky", [95.0], algo="fedprox", partition="iid", lr=0.1)
    make_run("runs/lost", [5.0], "diverged", algo="fedprox", partition="iid", lr=0.1, seed=1)
    rows, footnotes = cells(where={"lr": 0.1}, show="acc")
    assert [row for row in rows if "*" in row[-1]] == [
        ["FedAvg", "IID", "**81.00 ± 1.41**"],
        ["SCAFFOLD", "Dirichlet(0.1)", "**71.00 ± 1.41**"],
    ]
    assert ["FedProx", "IID", "95.00 (n=1)"] in rows and "1 done, 1 diverged for FedProx" in footnotes


def test_the_lowest_loss_and_the_fewest_rounds_to_a_target_are_best():
    make_run("runs/a", [10.0, 90.0], algo="fedavg", extra={"test_loss": 0.2})
    make_run("runs/b", [60.0, 70.0], algo="fedprox", extra={"test_loss": 0.5})
    rows, _ = cells(target=50, show="test_loss,rounds")
    assert rows[1:] == [["FedAvg", "**0.2000**", "4"], ["FedProx", "0.5000", "**2**"]]


@pytest.mark.parametrize("layout", [{}, {"show": "acc"}, {"across": "partition"}])
@pytest.mark.parametrize(
    "change", [{"epochs": 20}, {"keep_momentum": True}, {"mu": 0.5}, {"config": {"batch_size": 64}}]
)
def test_no_layout_hides_that_one_algorithm_was_treated_differently(layout, change):
    for algo in ("fedavg", "fedadam", "scaffold", "fednova"):
        make_run(f"runs/{algo}", [50.0], algo=algo, config={"warmup_epochs": 1 + len(algo) / 10})
    make_run("runs/odd", [50.0], algo="fedprox", **change)
    ((key, value),) = change.get("config", change).items()
    rows, footnotes = cells(**layout)
    assert re.search(rf"{key}=(\w+, but )?{str(value).lower()} for FedProx\.\n", footnotes)
    assert not re.search("warmup|server_lr|topology", f"{rows} {footnotes}")
    bare = fedsim.compare(**layout, footnotes=False)
    assert "for FedProx" not in bare.to_latex() and key in " ".join(bare.notes)


def test_a_value_that_could_not_be_picked_leaves_the_other_rows_whole():
    make_study()
    for lr in (0.1, 0.3):
        make_run(f"runs/lost{lr}", [5.0], "diverged", algo="fedprox", partition="iid", lr=lr)
    rows, _ = cells(pick="lr", across="partition")
    assert [row[0] for row in rows[1:]] == ["FedAvg", "FedProx", "FedProx", "SCAFFOLD"]
    assert rows[2] == ["FedProx", "diverged", "0.1", "-", "-"]


def test_the_starting_model_is_no_result_but_may_meet_a_target():
    for name, status, rows in [("a", "done", "0,20,0\n2,50,1"), ("b", "interrupted", "0,20,0")]:
        make_run(f"runs/{name}", [50.0], status, seed=ord(name))
        Path(f"runs/{name}/metrics.csv").write_text(f"round,test_acc,sim_s\n{rows}\n")
    (row,) = fedsim.compare(target=15).table.itertuples()
    assert (row.round_to_target_mean, row.status) == (0, "1 done, 1 unfinished (interrupted)")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"across": "partitions"}, "Did you mean partition"),
        ({"acros": "partition"}, "Did you mean across"),
        ({"names": {"fedavgg": "A"}}, "Did you mean fedavg"),
        ({"names": "Ours"}, "NAME=VALUE"),
        ({"where": "lr=0.2"}, "Choose from 0.1"),
        ({"show": "acuracy"}, "unknown column"),
        ({"x": "time"}, "give it to .plot"),
    ],
)
def test_a_slip_is_refused(keywords, message):
    make_run("runs/a", [50.0], algo="fedavg")
    with pytest.raises(BadInput, match=message):
        fedsim.compare(**keywords)


def test_a_bare_file_keeps_its_own_name():
    Path("runs").mkdir()
    Path("runs/local.csv").write_text("round,loss\n1,0.5\n")
    assert cells()[0][1][0] == "local"


def test_every_built_in_has_a_family_and_no_name_is_left_over():
    assert PAPERS_NAMES.keys() <= set(algorithms.shipped())
    assert {family_of(algo) for algo in algorithms.shipped()} == set(FAMILIES[:-1])


@pytest.fixture(scope="module")
def all_algorithms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("all")
    for index, algo in enumerate(algorithms.shipped()):
        for partition in ("iid", SKEWED) if index < 3 else ("iid",):
            config = {"algo": algo, "epochs": 10 + (index == 3)}
            extra = {"personal_acc": 90.0 - index}
            make_run(
                folder / f"{algo}{len(partition)}", [index], partition=partition, config=config, extra=extra
            )
    return folder


def test_many_algorithms_come_by_family_and_fit_80_columns(all_algorithms, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    results = fedsim.compare(all_algorithms, across="partition", columns="bytes,time,rounds")
    lines = results.to_text().splitlines()
    assert max(map(len, lines)) <= 80 and results.to_text(bold=True).count("\x1b[1m") == 4
    assert [line[:-1] for line in lines if line.endswith(":")] == 2 * list(FAMILIES[:-1])
    assert lines[lines.index("Personalised:") + 1].startswith("APFL")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_long_and_wide_latex_tables_fit_the_page(all_algorithms):
    make_study()
    names = {"fedavg": r"[50% & $_#{\^~} α≤β", "iid": "*<a|b>", "acc": "Top-1 ↑", "Personalised": "A & B"}
    tables = [
        fedsim.compare(all_algorithms, across="partition", names=names).to_latex(),
        fedsim.compare(target=65, names=names).to_latex(),
    ]
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        + "".join(rf"\begin{{table}}\caption{{Results}}{table}\end{{table}}" for table in tables)
        + r"\end{document}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True, text=True)
    assert done.returncode == 0 and not re.search("Overfull|too large|Missing char", done.stdout), done.stdout


def test_frames_figures_and_notebook_displays():
    make_study()
    results = fedsim.compare(fedsim.compare(Path("runs"), pick="lr"), names={"fedavg": "<b>$x$"})
    assert results.table["test_acc_mean"].tolist() == [81, 79, 61, 71]
    assert results.runs.groupby(["algo", "partition"])["test_acc"].min().to_dict() == SCORES
    assert results.metrics.query("round == 2")["test_acc"].tolist() == [50] * 8
    assert fedsim.Run(results.runs["path"][0]).config["lr"] == 0.1
    assert {*results.runs["lr"], *results.metrics["lr"]} == {0.1} and not results.metrics["lr_logged"].any()
    page = results._repr_html_()
    assert "&lt;b&gt;$x$" in page and "<strong>81.00 ± 1.41</strong>" in page
    figure = results.plot(x="round")
    figure.set_size_inches(3, 2)
    assert [axes.get_title() for axes in figure.axes] == ["IID", "Dirichlet(0.1)"]
    assert [text.get_text().strip() for text in figure.legends[0].texts] == ["<b>$x$", "SCAFFOLD"]
    figure.savefig("curves.pdf")
    assert b"Type3" not in Path("curves.pdf").read_bytes()


def test_no_module_can_take_the_place_of_a_call():
    package = Path(fedsim.__file__).parent
    assert not {path.stem for path in package.iterdir() if path.suffix or any(path.glob("*.py"))} & {
        *fedsim.__all__
    }
    code = "import fedsim.cli.sweep, fedsim, sys; assert callable(fedsim.sweep) and callable(fedsim.compare)"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"], check=True)


def test_no_run_of_hyphens_becomes_a_dash_in_latex():
    assert for_latex("a-b---c") == "a-b-{}-{}-c"
