"""`fedsim run` as a process of its own: signals, exit statuses, the screen, and what it imports."""

import fcntl
import os
import pty
import re
import shlex
import signal
import struct
import termios
from contextlib import suppress

import psutil
import pytest
import torch
from running import PATIENCE, ROOT, SABOTEUR, alive, as_flags, command, info, rows, small, until, workers_of

from fedsim.cli.main import main

SCRIPT = ROOT / "run_sim.py"


def family_when_training(process, folder):
    until(lambda: process.poll() is not None or (len(rows(folder)) > 1 and workers_of(folder)))
    return psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGHUP, os.killpg), (signal.SIGTERM, os.kill)]
)
def test_a_signal_keeps_the_work_and_prints_a_command_that_goes_on(tmp_path, monkeypatch, number, send):
    folder = tmp_path / "my run"
    with command(SCRIPT, *as_flags(small(tmp_path, rounds=10**6, out=folder))) as process:
        family = family_when_training(process, folder)
        send(process.pid, number)
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, info(folder)["status"]) == (130, "interrupted")
    found = re.fullmatch(r"fedsim: interrupted after round (\d+)\. Go on with: fedsim (.*)\n", errors)
    assert found, errors
    until(lambda: not alive(family))
    # Had it started from an earlier round, or from none, this would strike elsewhere or leave other rows.
    kept = int(found[1])
    assert kept - len(rows(folder)) in (0, 1)
    monkeypatch.setenv("TROUBLE", f"SIGTERM {kept + 2} 0")
    before = (folder / "metrics.csv").read_text()
    assert main(shlex.split(found[2])) == 130
    assert (folder / "metrics.csv").read_text().startswith(before)
    assert [int(row["round"]) for row in rows(folder)] == list(range(1, kept + 3))


def test_a_terminal_that_is_closed_stops_the_run_and_saves_it(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    folder = tmp_path / "run"
    # Opening the terminal in its new session makes it the controlling one, whose loss sends SIGHUP.
    script = (
        f"import runpy; open({os.ttyname(theirs)!r}); runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    )
    flags = as_flags(small(tmp_path, rounds=10**6, workers=1))
    with command("-c", script, *flags, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        family_when_training(process, folder)
        os.close(ours)
        assert process.wait(PATIENCE) == 130
    assert info(folder)["status"] == "interrupted"
    assert torch.load(folder / "checkpoint.pt")["history"]["round"] >= len(rows(folder))


def test_under_nohup_a_hang_up_changes_nothing(tmp_path):
    env = {"TROUBLE": "pause 2 0", "GATE": str(tmp_path / "gate")}
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with command(SCRIPT, *as_flags(small(tmp_path, workers=1)), env=env) as process:
            until((tmp_path / "gate.reached").exists)
            os.killpg(process.pid, signal.SIGHUP)
            (tmp_path / "gate.open").touch()
            _, errors = process.communicate(timeout=PATIENCE)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (process.returncode, errors, len(rows(tmp_path / "run"))) == (0, "", 8)


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_worker(tmp_path):
    env = {"TROUBLE": "hang 2 1", "STRUCK": str(tmp_path / "struck")}
    with command(SCRIPT, *as_flags(small(tmp_path)), env=env) as process:
        family = family_when_training(process, tmp_path / "run")
        until(lambda: (tmp_path / "struck").exists())
        os.killpg(process.pid, signal.SIGINT)
        assert any("second Ctrl-C" in line for line in process.stdout)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, info(tmp_path / "run")["status"]) == (130, "interrupted")
    assert "--resume" in errors
    until(lambda: not alive(family))


def test_a_signal_before_the_run_leaves_nothing(tmp_path):
    # As long as a cluster's scratch folder may be, and too long for a socket's path.
    (scratch := tmp_path / ("scratch" * 15)).mkdir()
    (model := tmp_path / "slow.py").write_text("import time\ndef model(shape, classes): time.sleep(600)")
    flags = as_flags(small(tmp_path, model=f"{model}:model"))
    with command(SCRIPT, *flags, env={"TMPDIR": str(scratch)}) as process:
        until(lambda: list(scratch.glob("fedsim-*/data-*")))
        os.killpg(process.pid, signal.SIGTERM)
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors) == (130, "fedsim: interrupted\n")
    assert not (tmp_path / "run").exists() and not list(scratch.glob("fedsim-*"))


def test_killing_the_parent_leaves_no_process_even_in_a_collective(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    env = {"TROUBLE": "hang 2 1", "TMPDIR": str(scratch)}
    with command(SCRIPT, *as_flags(small(tmp_path)), env=env) as process:
        family = family_when_training(process, tmp_path / "run")
        assert set(workers_of(tmp_path / "run")) <= {member.pid for member in family}
        process.kill()
        until(lambda: not alive(family))
    assert not list(scratch.glob("fedsim-*"))


@pytest.mark.parametrize("trains", [False, True])
def test_a_closed_pipe_gives_no_traceback_and_does_not_end_training(tmp_path, trains):
    reading, writing = os.pipe()
    os.close(reading)
    with command(SCRIPT, *as_flags(small(tmp_path)) if trains else ["--help"], stdout=writing) as process:
        os.close(writing)
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors, len(rows(tmp_path / "run"))) == (
        (0, "", 8) if trains else (141, "", 0)
    )


def test_a_terminal_gets_one_bar(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    screen = b""
    with command(SCRIPT, *as_flags(small(tmp_path)), stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
        assert process.wait(PATIENCE) == 0
    os.close(ours)
    (bar,) = (line for line in screen.decode().split("\r\n") if "round " in line)
    frames = bar.split("\r")
    assert len(frames) >= 8 and max(map(len, frames)) <= 80
    assert len({frame.rindex("|") for frame in frames if frame}) == 1
    assert re.match(r"round 8/8 \|.+\| loss [\d.]+, .*test .*%, [\d,]+/s, 00:00 left", frames[-1])


def test_a_pipe_gets_plain_lines_once_each_with_the_placement_first(tmp_path, capsys):
    assert main(["run", *as_flags(small(tmp_path))]) == 0
    out, errors = capsys.readouterr()
    lines, pids = out.splitlines(), workers_of(tmp_path / "run")
    assert lines[0].startswith("saboteur: 4 clients on 2 workers over gloo")
    assert lines[1:3] == [
        f"  worker {r} on cpu (pid {pids[r]}): clients {2 * r}, {2 * r + 1}" for r in (0, 1)
    ]
    assert re.findall(r"^round (\d)/8", out, re.M) == list("012345678")
    assert f"Done: test accuracy {float(rows(tmp_path / 'run')[-1]['test_acc']):.2f}%" in out
    assert not errors and "\r" not in out and "\x1b" not in out


def test_the_summary_writes_a_thousand_epochs_out(tmp_path, capsys):
    data = "--dataset synthetic --model linear --train-samples 20 --test-samples 20"
    work = "--clients 1 --batch-size 20 --tau 500 --rounds 2 --lr 0.001"
    assert main(["run", *data.split(), *work.split(), "--out", str(tmp_path / "run")]) == 0
    assert "  1,000 epochs in " in capsys.readouterr().out


def test_the_header_says_what_trains_on_what_and_the_summary_has_personal_accuracy(tmp_path, capsys):
    changes = {
        "algo": "fedbn",
        "model": f"{SABOTEUR}:dropout",
        "workers": 1,
        "rounds": 2,
        "val_fraction": 0.25,
    }
    rate = as_flags({"schedule": "1 0.1", "warmup_epochs": 0.5, "momentum": 0.8, "weight_decay": 0.001})
    assert main(["run", *as_flags(small(tmp_path, **changes)), *rate]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[3:7] == [
        "  180 training, 60 validation and 60 test samples of shape 8",
        "  3 classes: 0 (60), 1 (60), 2 (60)",
        "  sgd, lr 0.05, Nesterov momentum 0.8, weight decay 0.001, batch 8",
        "  stepwise schedule, x0.1 at epoch 1, warm-up until epoch 0.5",
    ]
    personal = float(rows(tmp_path / "run")[-1]["personal_acc"])
    assert f"(clients' own models {personal:.2f}%" in "".join(lines)
    assert max(len(line) for line in lines if str(tmp_path) not in line) <= 80


@pytest.mark.parametrize(
    ("trouble", "cause"), [("raise 1 1", "the saboteur struck"), ("nan 1 0", "diverged")]
)
def test_a_failed_or_diverged_run_exits_with_1(tmp_path, monkeypatch, capsys, trouble, cause):
    monkeypatch.setenv("TROUBLE", trouble)
    assert main(["run", *as_flags(small(tmp_path)), "--quiet"]) == 1
    out, errors = capsys.readouterr()
    assert not out and cause in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [("--help", 0, "--local-epochs"), ("--algo overlap -h", 0, "--alpha"), ("--clinets 3", 2, "--clients?")],
)
def test_help_and_refusals_need_no_heavy_library(flags, status, said):
    with command("-X", "importtime", SCRIPT, *flags.split()) as process:
        out, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status and said in out + errors
    imported = set(re.findall(r"\| +(\w+)", errors))
    assert "fedsim" in imported and not imported & {"torch", "torchvision", "pandas", "matplotlib"}
