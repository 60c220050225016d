"""Flags and configs: what is refused before any worker starts, and what is understood."""

import shlex
import tomllib
from contextlib import suppress

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from running import SABOTEUR, as_flags, small, write_blobs

from fedsim import Algorithm
from fedsim.cli.main import main
from fedsim.cli.parser import read_flags
from fedsim.errors import BadInput
from fedsim.launch import supervise
from fedsim.settings import algorithms
from fedsim.settings.run import TYPES, resolve


def parsed(line):
    return resolve(read_flags(shlex.split(line))).flat()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--algo fedavgg", "Did you mean fedavg?"),
        ("--model resnet81", "Did you mean resnet18?"),
        ("--dataset cifra10", "Did you mean cifar10?"),
        ("--schedule cosin", "Did you mean cosine?"),
        ("--device gpu", "cuda"),
        ("--batch-sise 3", "Did you mean --batch-size?"),
        ("--learning-rate 0.1", "Did you mean --lr?"),
        ("--algo fedavg --alpha 0.1", "dirichlet:ALPHA"),
        ("--algo fedadagrad --beta2 0.5", "belongs to fedadam, fedyogi"),
        ("--clients 0", "--clients must be above 0"),
        ("--clients 2.5", "whole number"),
        ("--clients", "needs a value"),
        ("--clients 2 4", "fedsim sweep"),
        ("--partition dirichlet 0.5", "did you mean dirichlet:0.5?"),
        ("--clients 2000000", "limited to 1,000,000"),
        ("--clients 241", "240"),
        ("--size 2", "given twice"),
        ("--cohort 5", "exceeds --clients"),
        ("--algo overlap --cohort 2", "every client"),
        ("--algo fedavg --faulty 0.1", "--faulty"),
        ("--lr -0.1", "--lr must be above 0"),
        ("--lr nan", "finite"),
        ("--momentum 1", "below 1"),
        ("--tau 1e12", "--tau is limited"),
        ("--batch_size 1e30", "--batch-size is limited"),
        ("--warmup-epochs 1e308", "--warmup-epochs is limited"),
        ("--local-epochs 1", "not both"),
        ("--epochs 1", "not both"),
        ("--schedule 150 0.1 250", "pairs"),
        ("--schedule 250 0.1 150 0.1", "rising"),
        ("--swa-start 100", "past the run"),
        ("--nesterov maybe", "true or false"),
        ("--backend nccl", "--backend gloo"),
        ("--workers 1000", "limited to 256"),
        ("--config nowhere/x.toml", "no such config"),
        ("--config ~nobody-at-all/x.toml", "no such config"),
        ("--resume nowhere", "no such folder"),
        ("--resume .", "not a run's folder"),
        ("--out blobs.npz", "cannot write to"),
        ("--out .", "not empty"),
        (f"--model {shlex.quote(str(SABOTEUR))}:too_few_outputs", "needs [3, 3]"),
    ],
)
def test_bad_input_is_refused_before_any_worker(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervise, "run_workers", lambda *_: pytest.fail("workers were started"))
    assert main(["run", *as_flags(small(tmp_path)), *shlex.split(flags)]) == 2
    out, errors = capsys.readouterr()
    assert cause in errors and not out and len(errors.splitlines()) <= 2
    assert [path.name for path in tmp_path.iterdir()] == ["blobs.npz"]


def test_a_run_that_cannot_fit_is_refused_with_the_estimate(tmp_path, capsys):
    (tmp_path / "wide.py").write_text(
        "from torch.nn import *\n"
        "def model(s, c): return Sequential(Linear(s[0], 400_000), Linear(400_000, c))"
    )
    data = write_blobs(tmp_path / "many.npz", 200_000)
    flags = small(tmp_path, model=f"{tmp_path}/wide.py:model", dataset=data, clients=200_000, workers=1)
    assert main(["run", *as_flags(flags)]) == 2
    errors = capsys.readouterr().err
    # Momentum and the algorithm's state, kept and staged, for each client.
    expected = 200_000 * 4 * (4_800_003 * 4) / 2**30
    assert f"{expected:,.1f} GiB of it" in errors and "lower --clients" in errors


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("clinets = 4", "Did you mean --clients?"),
        ('lr = "0.1"', "--lr takes a finite number"),
        ("clients = true", "--clients"),
        ("nesterov = 1", "true or false"),
        ("model = 18", "--model takes text"),
        ("lr = [0.1, 0.2]", "fedsim sweep"),
        ("[training]\nlr = 0.1", "table"),
        ("lr: 0.1", "as TOML"),
        (f"seed = {10**400}", "--seed is limited to 4,294,967,295"),
        ('out = "a\\u0000"', "--out takes text"),
    ],
)
def test_a_wrong_config_is_refused(tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(BadInput) as refusal:
        resolve({"config": tmp_path / "run.toml"})
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--algo LocalSGD --dataset CIFAR-10 --model ResNet18", "--model resnet18"),
        ("--batch_size=32 --LR 1e-2 --clients 1e1", "--batch-size 32 --lr 0.01 --clients 10"),
        ("--optimizer AdamW --schedule Constant", "--optimizer adamw --schedule constant --lr 0.001"),
        ("--nesterov False --no_augment", "--no-nesterov --augment no"),
        ("--nesterov --no-nesterov", "--no-nesterov"),
        ("--lr 0.5 --lr 0.2", "--lr 0.2"),
        ("--size 8 --cp 3 --bs 5 --epoch 2 -p --save", "--clients 8 --tau 3 --batch-size 5 --epochs 2"),
        ("--NIID --warmup True --model res", "--partition dirichlet:0.5 --warmup-epochs 5 --model resnet18"),
        ("--all_reduce --warmup False", "--algo sync --warmup-epochs 0"),
    ],
)
def test_ordinary_variations_mean_the_same(typed, meant):
    assert parsed(typed) == parsed(meant)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_from_windows_in_a_home_folder_with_spaces(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = '# café\r\nAlgo = "FedProx"\r\nbatch-size = 5\r\nlr = 1\r\nschedule = [3, 0.1]\r\n'
    (tmp_path / "my run.toml").write_bytes(text.encode(encoding))
    assert parsed("--config '~/my run.toml'") == parsed("--algo fedprox --bs 5 --lr 1 --schedule 3 0.1")


def test_flags_win_over_a_config_and_displace_their_rivals(tmp_path):
    (path := tmp_path / "run.toml").write_text(
        'algo = "fedprox"\nmu = 3\nlocal_epochs = 2\nrounds = 5\nlr = 0.3'
    )
    found = parsed(f"--config {path} --algo fedavg --tau 4 --epochs 2")
    assert found == parsed("--algo fedavg --tau 4 --epochs 2 --lr 0.3")
    assert not found.keys() & {"mu", "local_epochs", "rounds"}


@pytest.mark.parametrize(
    ("members", "flags", "cause"),
    [
        ({"brake": 0.5}, {"brake": 0.1}, "Mine.brake is not a flag; annotate it, as in `brake: float = 0.5`"),
        ({"defaults": {"keep_moment": False}}, {}, "Mine.defaults: unknown setting '--keep-moment'"),
    ],
)
def test_a_slip_in_an_algorithms_class_is_placed_there(members, flags, cause):
    with pytest.raises(BadInput, match=cause):
        resolve({"algo": type("Mine", (Algorithm,), members), **flags})


fractions = st.floats(0.01, 0.99)
valid = st.fixed_dictionaries(
    {"algo": st.sampled_from(algorithms.shipped())},
    optional={
        "clients": st.integers(2, 100),
        "lr": st.floats(1e-9, 10),
        "momentum": fractions,
        "nesterov": st.booleans(),
        "augment": st.booleans(),
        "tau": st.integers(1, 1000),
        "rounds": st.integers(1, 10**6),
        "seed": st.integers(0, 2**32 - 1),
        "schedule": st.sampled_from(["constant", "cosine", "1.5 0.1 3 0.5"]),
        "partition": st.sampled_from(["iid", "labels:3", "dirichlet:0.1"]),
        "clip_grad": fractions,
    },
)


@settings(max_examples=150)
@given(valid)
def test_values_survive_the_command_line_and_the_saved_config(values):
    try:
        flat = resolve(values).flat()
    except BadInput:
        # Some algorithms cannot take some of these values, and the command line must then say so too.
        with pytest.raises(BadInput):
            resolve(read_flags(as_flags(values)))
        return
    assert values.items() <= flat.items()
    assert resolve(read_flags(as_flags(values))).flat() == flat
    saved = tomllib.loads(tomli_w.dumps(flat))
    assert resolve(saved).flat() == resolve({}, saved).flat() == flat


# Names of modules and files are left out, since to resolve one is to run it.
words = st.sampled_from(
    ["", " ", "0", "-1", "1e999", "nan", "0.5", "3", "true", "auto", ":", "1:", "é", "~", "1 2"]
)
anything = words | st.booleans() | st.integers() | st.floats() | st.dates() | st.lists(words, max_size=2)


@settings(max_examples=1500)
@given(st.dictionaries(st.sampled_from([*TYPES, "algo", "gmf", "warmup"]), anything, min_size=1, max_size=2))
def test_any_value_is_either_usable_or_refused_in_words(values):
    for source in (lambda: values, lambda: read_flags(as_flags(values))):
        with suppress(BadInput):
            flat = resolve(source()).flat()
            assert tomllib.loads(tomli_w.dumps(flat)) == flat
