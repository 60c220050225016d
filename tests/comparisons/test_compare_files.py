import numpy as np
import pytest

from fedsim.comparisons.grouping import compare
from fedsim.comparisons.records import collect
from fedsim.errors import BadInput
from fedsim.runs.metrics import read_metrics

CLEAN = "round,test_acc,bytes_up,drift\n1,40.5,1000,\n2,55.125,2500000,0.001\n"
AUTHORS = """BEGIN-TRAINING
World-Size,2
Batch-Size,128
Epoch,itr,BT(s),avg:BT(s),std:BT(s),CT(s),avg:CT(s),std:CT(s),Loss,avg:Loss,Prec@1,avg:Prec@1,val
0,0,0.0,0.0,0.0,0.0,0.0,0.0,2.4,2.4,9.0,9.0,-1
0,97,0.1,0.1,0.0,0.1,0.1,0.0,1.7,1.9,35.0,30.0,-1
0,-1,9.5,-1,-1,2.0,-1,-1,-1,-1,-1,-1,41.5
1,97,0.1,0.1,0.0,0.1,0.1,0.0,1.2,1.4,55.0,50.0,-1
1,-1,19.0,-1,-1,4.0,-1,-1,-1,-1,-1,-1,{final}
2,0,0.1,0.1,0.0,0.1,0.1,0.0,1.1,1.1,60.0,60.0,-1
"""


def read(tmp_path, content, **options):
    path = tmp_path / "metrics.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_metrics(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        ("Résultats;;\n\n" + CLEAN.replace("\n", "\n,,,\n\n")).encode("cp1252"),
        "sep=;\nROUND; Test Acc ;Bytes-Up;Drift;note\n2;55,125%;2.500.000;1,0E-03;late\n1;40,5%;1.000;N/A;\n",
        '"round","test_acc","bytes_up","drift"\n"1","40.5","1,000",""\n"2","55.125","2,500,000","0.001"\n',
    ],
)
def test_a_resaved_file_reads_as_the_original(tmp_path, content):
    expected = {
        "round": [1, 2],
        "test_acc": [40.5, 55.125],
        "bytes_up": [1e3, 2.5e6],
        "drift": [np.nan, 1e-3],
    }
    np.testing.assert_equal(read(tmp_path, content), expected)


def test_a_half_written_number_is_not_read(tmp_path):
    assert read(tmp_path, "round,test_acc\n1,40.5\n2,5", growing=True)["test_acc"].tolist() == [40.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header row"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("55.125", "5-May"), "line 3: test_acc is '5-May'"),
        (CLEAN.replace(".", ","), "line 2: 5 cells|line 3: 6 cells"),
        ("round;test_acc;bytes_up\n1;40;1,234\n", "could be 1234.0 or 1.234"),
        ("round;test_acc\n1;40,5\n2;50.5\n", "write a plain number"),
        (CLEAN + "2,60,1,1\n", "round 2 twice"),
        (CLEAN + "3,6", "line 4: 2 cells under 4 headings"),
        ("round,test_acc,Test_Acc\n1,2,3\n", "two columns"),
        ("round,test_acc\n1,4050\n", "no percentage"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, content)


def test_the_authors_log_gives_a_row_for_each_finished_epoch(tmp_path):
    expected = {"epoch": [1, 2], "test_acc": [41.5, 58], "train_loss": [1.9, 1.4], "train_acc": [30, 50]}
    np.testing.assert_equal(read(tmp_path, AUTHORS.format(final=58)), expected | {"wall_s": [9.5, 19]})


def test_the_authors_seeds_fold_and_their_ranks_do_not(tmp_path):
    (tmp_path / "olsgd").mkdir()
    for tau, seed, rank in np.ndindex(2, 2, 2):
        name = f"olsgd/lr0.100_bs128_cp{tau + 1}_a0.60_b0.70_e{seed}_r{rank}_n2.csv"
        (tmp_path / name).write_text(AUTHORS.format(final=50 + seed + 10 * rank))
    comparison = compare(collect([str(tmp_path)], []), [])
    assert [comparison.describe(group, comparison.keys) for group in comparison.groups] == [
        "olsgd tau=1",
        "olsgd tau=2",
    ]
    assert [run.final("test_acc") for run in comparison.groups[0].done] == [50, 51]


def test_bare_files_are_named_by_their_paths(tmp_path):
    for name in ("a/metrics.csv", "b/x_seed0.csv", "b/x_seed1.csv", "c/x.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(CLEAN)
    (tmp_path / "lost.csv").write_text("round,test_acc,train_loss\n1,30,2\n2,10,nan\n")
    groups = compare(collect([str(tmp_path)], []), []).groups
    assert {group.algo: len(group.done) for group in groups} == {"a": 1, "b/x": 2, "c/x": 1, "lost": 0}
