import html
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from isolation import offline
from made_up_runs import make_run

from fedsim.cli.compare import main
from fedsim.comparisons import retime
from fedsim.comparisons.grouping import compare
from fedsim.comparisons.plots import curves, figures, panels
from fedsim.comparisons.plots.timeline import timeline_figure
from fedsim.comparisons.records import Record, collect
from fedsim.errors import BadInput

NAME = "_<script>document.title='run'</script>$\\x{$"
# The report runs no script, so this page looks at it from outside.
PROBE = """<iframe src="report.html" width="1000" height="3000"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const visible = () => all(".tabs img").filter((image) => image.offsetWidth).map((image) => image.alt);
  const before = visible();
  all(".tabs label").at(-1).click();
  const drawn = all("img").filter((image) => image.naturalWidth).length;
  document.querySelector("pre").textContent = [
    page.title, page.querySelector("td").textContent, drawn + "/" + all("img").length, before, visible(),
  ].join("\\n");
};</script>"""

pytestmark = pytest.mark.usefixtures("in_scratch")


def load():
    return compare(collect(["runs"], []), [])


def labels_of(figure):
    return [" ".join(text.get_text().split()) for text in figure.legends[0].texts]


def final_values(axes):
    return [line.get_ydata()[-1] for line in axes.lines]


def test_a_study_has_a_panel_for_each_partition_and_a_colour_for_each_algorithm():
    for algo, partition, seed in np.ndindex(2, 2, 2):
        flags = {"algo": ("localsgd", "overlap")[algo], "partition": ("iid", "labels:2")[partition]}
        accuracies = [10, 50 + 10 * algo - 20 * partition + 2 * seed]
        make_run(f"runs/{algo}{partition}{seed}", accuracies, seed=seed, lr=0.1 + algo + partition, **flags)
    comparison = load()
    figure = curves.curves_figure(comparison, curves.View("round", panel=panels.choose_panel(comparison)))
    left, right = figure.axes
    assert (left.get_title(), right.get_title()) == ("IID", "2-label")
    assert labels_of(figure) == [
        "Local SGD lr=0.1 (IID), 1.1 (2-label)",
        "Overlap-Local-SGD lr=1.1 (IID), 2.1 (2-label)",
    ]
    assert [line.get_color() for line in left.lines] == [line.get_color() for line in right.lines]
    assert right.lines[1].get_xydata().tolist() == [[2, 10], [4, 41]]
    assert right.collections[1].get_paths()[0].vertices[:, 1].max() == pytest.approx(41 + 2**0.5)


def test_seeds_evaluated_at_different_times_end_at_the_tables_mean():
    runs = [
        Record(Path(), {}, "done", {"sim_s": np.array(x), "test_acc": np.array(y)})
        for x, y in [([1, 3], [10, 30]), ([2, 4], [20, 60])]
    ]
    x, mean, _ = curves.band(runs, curves.View("sim_s"))
    assert (x.tolist(), mean.tolist()) == ([2, 3, 4], [20, 35, 45])


def test_the_timeline_shows_overlapped_transfers_under_the_next_steps():
    make_run("runs/a", [50.0], algo="overlap", tau=8, network="100Mbps,0ms", topology="server")
    timeline = []
    assert list(retime.replay(load().groups[0].runs[0], timeline)) == pytest.approx([0.08, 0.16])
    computing, sending = timeline_figure({"a": timeline}, 1).axes[0].collections[:2]
    spans = [
        [tuple(bar.get_extents().intervalx.round(6)) for bar in row.get_paths()]
        for row in (computing, sending)
    ]
    assert spans == [[(0, 0.08), (0.08, 0.16)], [(0.08, 0.12), (0.16, 0.2)]]


def test_a_crowded_partition_keeps_its_structure():
    counts = 5 * np.eye(10, dtype=int)[np.arange(10_000) % 10]
    picture = figures.partition_figure(counts, list("abcdefghij")).axes[1].images[0].get_array()
    assert np.array_equal(picture, np.repeat(np.eye(10), 100, axis=1))


def test_a_partition_is_saved_in_the_format_of_its_name():
    counts = np.array([[3, 0], [1, 2]])
    figures.draw_partition(counts, [NAME, "猫"], "new/split.pdf")
    assert Path("new/split.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(BadInput, match="cannot write"):
        figures.draw_partition(counts, ["a", "b"], "new/split.pdf/under.png")


def test_the_report_is_self_contained_and_works_in_a_browser(tmp_path):
    make_run("runs/a", [40.0, 50.0], config={"algo": NAME})
    make_run("runs/b", [40.0], "diverged", algo="overlap", info={"error": NAME})
    main(["--report", "report.html"])
    text = Path("report.html").read_text(encoding="utf-8")
    assert "<script" not in text
    assert set(re.findall(r'(?:src|href)="(\w+)', text)) == {"data"}

    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("needs chromium")
    Path("probe.html").write_text(PROBE)
    flags = "--headless --disable-gpu --disable-background-networking --allow-file-access-from-files"
    command = [*offline(), browser, *flags.split(), f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    if os.geteuid() == 0 or "-rn" in command:  # Chromium's sandbox refuses to start for root
        command.append("--no-sandbox")
    page = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=90
    )
    assert html.unescape(re.search("<pre>(.*)</pre>", page.stdout, re.DOTALL)[1]).split("\n") == [
        "fedsim: 2 runs compared",
        NAME,
        "6/6",
        "test accuracy (%) against epoch",
        "test accuracy (%) against simulated time (s)",
    ]


def legend(x):
    return labels_of(curves.curves_figure(load(), curves.View(x)))


def test_a_flag_that_was_left_off_reads_none(capsys):
    make_run("runs/a", [50.0])
    make_run("runs/b", [40.0], compress="bf16")
    assert legend("epoch") == ["compress=none", "compress=bf16"]
    main(["--no-plot"])
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()[2:]] == ["none", "bf16"]


def test_the_legend_has_what_differs_in_the_work_and_not_what_defines_an_algorithm():
    make_run("runs/a", [40.0, 50.0], algo="fedavgm")
    make_run("runs/b", [40.0, 50.0], algo="diloco", tau=4, clip_grad=1)
    assert legend("epoch") == [
        "DiLoCo tau=4 clip_grad=1 optimizer=adamw lr=0.001",
        "FedAvgM tau=8 optimizer=sgd lr=0.02",
    ]
    assert [label.split()[-1] for label in legend("sim_s")] == ["topology=ring", "topology=server"]


def test_a_curve_starts_at_round_0_unless_the_axis_is_logarithmic():
    Path("runs").mkdir()
    Path("runs/a.csv").write_text("round,test_perplexity\n0,50000\n1,60\n2,40\n3,30\n")
    (axes,) = curves.curves_figure(load(), curves.View("round")).axes
    assert axes.lines[0].get_xdata().tolist() == [0, 1, 2, 3] and 60 < axes.get_ylim()[1] < 100
    (axes,) = curves.curves_figure(load(), curves.View("round", log_x=True)).axes
    assert axes.lines[0].get_xdata().tolist() == [1, 2, 3] and axes.get_xlim()[0] > 0.5


@pytest.mark.parametrize("panel", [None, "algo", "model"])
def test_different_data_never_share_an_axis(panel):
    data = [("/my/data.npz", "aaaa"), ("/my/data.npz", "bbbb"), ("mnist", "cccc")]
    for index, (dataset, digest) in enumerate(data):
        make_run(f"runs/{index}", [10.0 * index], dataset=dataset, info={"data": digest})
    figure = curves.curves_figure(load(), curves.View("round", panel=panel))
    assert [final_values(axes) for axes in figure.axes] == [[0], [10], [20]]
    assert "bbbb" in figure.axes[1].get_title()
    assert not figure.axes[0].get_shared_y_axes().joined(*figure.axes[:2])


def test_a_setting_that_differs_only_between_panels_is_in_their_titles():
    make_run("runs/a", [50.0], dataset="cifar10")
    make_run("runs/b", [90.0], dataset="mnist", model="mlp")
    titles = [axes.get_title() for axes in curves.curves_figure(load(), curves.View("round")).axes]
    assert titles == ["cifar10, cnn", "mnist, mlp"]


def test_personal_accuracy_has_a_panel_of_its_own():
    make_run("runs/a", [40.0], algo="fedavg")
    make_run("runs/b", [41.0], algo="fedbn", extra={"personal_acc": 78.0})
    shared, personal = curves.curves_figure(load(), curves.View("round")).axes
    assert (shared.get_ylabel(), final_values(shared)) == ("test accuracy (%)", [40, 41])
    assert (personal.get_ylabel(), final_values(personal)) == ("personal accuracy (%)", [40, 78])
    assert personal.lines[1].get_color() == shared.lines[1].get_color()
