"""`fedsim.optim` on real Gloo ranks. test_check.py compares it with the simulator for every algorithm."""

import copy
import io
import os
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import pytest
import stored_optim
import torch
import torch.distributed as dist
from reference import BASE, EQUAL, assert_same, bare, normed, write_data
from running import ROOT
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import lr_scheduler as schedulers

import fedsim
from fedsim import optim
from fedsim.algorithms.easgd import EASGD
from fedsim.algorithms.feddyn import FedDyn
from fedsim.algorithms.fedprox import FedProx
from fedsim.algorithms.localsgd import LocalSGD
from fedsim.algorithms.overlap import Overlap
from fedsim.algorithms.postlocal import PostLocal
from fedsim.check.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(2)) as ranks:
        yield ranks


def loss(model, rank, step):
    generator = torch.Generator().manual_seed(1000 * rank + step)
    x = torch.randn(6, 2, 4, 4, generator=generator).to(next(model.parameters()).dtype) + rank
    return nn.functional.cross_entropy(model(x), torch.randint(3, (6,), generator=generator))


def train(model, optimizer, rank, steps):
    for step in steps:
        loss(model, rank, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.average()
    return snapshot(model)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def mean(states):
    return {
        key: (sum(s[key] for s in states) / len(states)).to(value.dtype) for key, value in states[0].items()
    }


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 0.1, **options)


def test_rank_0s_weights_and_buffers_are_broadcast(ranks):
    def start(rank):
        model = normed().to(memory_format=torch.channels_last)
        model[0].weight.requires_grad = False
        for tensor in model.state_dict().values():
            tensor += 3 * rank
        optim.LocalSGD(model, lr=0.1, tau=2)
        return snapshot(model)

    for state in ranks.call(start):
        assert_same(state, normed().state_dict(), 0)


def test_local_sgd_with_a_scheduler_is_torch_sgd_averaged_by_hand(ranks):
    def ours(rank):
        model = normed()
        optimizer = optim.LocalSGD(model, lr=0.1, tau=3, momentum=0.9, weight_decay=0.01)
        scheduler, states = schedulers.OneCycleLR(optimizer, 0.3, total_steps=8), []
        for step in range(7):
            states.append(train(model, optimizer, rank, [step]))
            scheduler.step()
        return states

    found, models = ranks.call(ours), [normed(), normed()]
    optimizers = [sgd(model, momentum=0.9, weight_decay=0.01) for model in models]
    cycles = [schedulers.OneCycleLR(each, 0.3, total_steps=8) for each in optimizers]
    for step in range(7):
        for rank, model in enumerate(models):
            model.zero_grad()
            loss(model, rank, step).backward()
            optimizers[rank].step()
            cycles[rank].step()
        average = mean([snapshot(model) for model in models])
        for rank, model in enumerate(models):
            if step % 3 == 2:
                model.load_state_dict(average)
            assert_same(found[rank][step], model.state_dict())


def test_sync_is_ddp_even_when_the_scheduler_steps_before_the_average(ranks):
    def both(rank):
        states = []
        for wrapped in (True, False):
            model = bare()
            optimizer = torch.optim.AdamW(model.parameters(), 0.1)
            optimizer = optim.wrap(model, optimizer, "sync") if wrapped else optimizer
            scheduler = schedulers.OneCycleLR(optimizer, 0.1, total_steps=6, pct_start=0.5)
            runner = model if wrapped else nn.parallel.DistributedDataParallel(model)
            for step in range(4):
                loss(runner, rank, step).backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                if wrapped:
                    optimizer.average()
            states.append(snapshot(model))
        return states

    for ours, theirs in ranks.call(both):
        assert_same(ours, theirs)


@pytest.mark.parametrize("algorithm", [LocalSGD(gmf=0.5), Overlap(), "sync", "scaffold", "fednova"], ids=str)
def test_steps_that_grad_scaler_skips_on_one_rank_leave_all_ranks_agreed(ranks, algorithm):
    def scaled(rank):
        model, scaler = bare().float(), torch.amp.GradScaler("cpu", init_scale=1024)
        optimizer = optim.wrap(model, sgd(model, momentum=0.9), algorithm, tau=2)
        scheduler = schedulers.ExponentialLR(optimizer, 0.8)
        for step in range(12):
            # The last step of a round, and then a whole round.
            overflow = torch.inf if rank == 1 and step in (3, 6, 7) else 1
            scaler.scale(loss(model, rank, step) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
            optimizer.average()
        with optimizer.global_model():
            return snapshot(model), scaler.get_scale()

    (first, scale), (second, lowered) = ranks.call(scaled)
    assert (scale, lowered) == (1024, 128)
    assert_same(second, first, 0)
    assert 0.01 < (first["0.weight"] - bare()[0].weight).abs().max() < 5


def test_a_step_skipped_in_lockstep_leaves_the_other_ranks_gradient(ranks):
    def one_step(rank):
        model = bare()
        optimizer = optim.wrap(model, sgd(model), "sync")
        loss(model, rank, 0).backward()
        if rank == 0:
            optimizer.step()
        optimizer.average()
        return snapshot(model)

    model = bare()
    loss(model, 0, 0).backward()
    sgd(model).step()
    for state in ranks.call(one_step):
        assert_same(state, model.state_dict())


@pytest.mark.parametrize(
    "algorithm", [Overlap(), "cocod", "scaffold", "fedbn", PostLocal(gmf=0.5, switch_epoch=2)], ids=str
)
@pytest.mark.parametrize("pause", [4, 6], ids=["within a round", "after an average"])
def test_a_saved_state_goes_on_bit_for_bit(ranks, algorithm, pause):
    def make(model):
        return optim.wrap(model, sgd(model, momentum=0.9), algorithm, tau=3, steps_per_epoch=3)

    def both(rank):
        model, other, file = normed(), normed(), io.BytesIO()
        train(model, optimizer := make(model), rank, range(pause))
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        uninterrupted = train(model, optimizer, rank, range(pause, 13))
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        # The harder order: the broadcast in `wrap` then overwrites what was loaded.
        other.load_state_dict(weights)
        (optimizer := make(other)).load_state_dict(state)
        return train(other, optimizer, rank, range(pause, 13)), uninterrupted

    for resumed, uninterrupted in ranks.call(both):
        assert_same(resumed, uninterrupted, 0)


def test_overlaps_global_model_is_the_mean_and_only_on_loan(ranks):
    def look(rank):
        model = normed()
        optimizer = optim.OverlapLocalSGD(model, lr=0.1, tau=2, alpha=0.6, gmf=0.7, momentum=0.9)
        before = train(model, optimizer, rank, range(6))
        with optimizer.global_model():
            inside = snapshot(model)
        return before, inside, snapshot(model)

    befores, insides, afters = zip(*ranks.call(look), strict=True)
    assert not torch.equal(befores[0]["1.running_mean"], befores[1]["1.running_mean"])
    for rank in range(2):
        assert_same(insides[rank], mean(befores))
        assert_same(afters[rank], befores[rank], 0)


def test_a_model_that_init_changes_is_where_clients_start(ranks):
    class Halved(fedsim.Algorithm):
        def init(self, clients, server):
            server.x = server.x / 2

    def start(rank):
        optim.wrap(model := bare(), sgd(model), Halved)
        return snapshot(model)

    assert_same(ranks.call(start)[1], {key: value / 2 for key, value in bare().state_dict().items()})


def test_sparse_gradients_can_be_corrected(ranks):
    def embedded(sparse, rank):
        torch.manual_seed(0)
        model = nn.Embedding(5, 3, sparse=sparse)
        optimizer = optim.wrap(model, sgd(model), "scaffold", tau=2)
        for step in range(6):
            optimizer.zero_grad()
            model(torch.tensor([rank, step % 5])).square().sum().backward()
            optimizer.step()
            optimizer.average()
        return snapshot(model)

    assert_same(ranks.call(partial(embedded, True))[0], ranks.call(partial(embedded, False))[0], 1e-6)


def unfreeze_later(model):
    model[0].weight.requires_grad = False
    optimizer = optim.LocalSGD(model, lr=0.1, tau=1)
    model[0].weight.requires_grad = True
    optimizer.average()


def after(steps, change, algorithm="overlap"):
    def misuse(model):
        optimizer = optim.wrap(model, sgd(model), algorithm, tau=2)
        train(model, optimizer, dist.get_rank(), range(steps))
        change(model)
        train(model, optimizer, dist.get_rank(), range(4))

    return misuse


def lbfgs(model, algorithm, **options):
    optim.wrap(model, torch.optim.LBFGS(model.parameters(), **options), algorithm).step(lambda: 0.0)


MISUSES = {
    "pass the model itself": lambda m: optim.OverlapLocalSGD(m.parameters(), lr=0.1, tau=2),
    "the ranks' models then differed": after(0, lambda m: dist.get_rank() or load(m)),
    "Make the optimizer afterwards": after(3, lambda m: m[-1].reset_parameters(), "diloco"),
    "changed its device, dtype or shape": after(1, nn.Module.float),
    "0.weight was removed or replaced": after(0, lambda m: m.load_state_dict(snapshot(m), assign=True)),
    "0.weight was frozen during training": after(4, lambda m: m[0].requires_grad_(False), "diloco"),
    "LBFGS needs gradients": lambda m: lbfgs(m, "sync"),
    "mislead a line search": lambda m: lbfgs(m, "fedprox", line_search_fn="strong_wolfe"),
    "DistributedDataParallel": lambda m: optim.LocalSGD(
        nn.parallel.DistributedDataParallel(m), lr=0.1, tau=2
    ),
    "SyncBatchNorm": lambda m: optim.LocalSGD(nn.SyncBatchNorm.convert_sync_batchnorm(m), lr=0.1, tau=2),
    "tau must be": lambda m: optim.LocalSGD(m, lr=0.1, tau=0),
    "--alpha must": lambda m: optim.OverlapLocalSGD(m, lr=0.1, tau=2, alpha=1),
    "stable only": lambda m: optim.wrap(m, sgd(m), EASGD(alpha=0.7)),
    "Did you mean fedprox": lambda m: optim.wrap(m, sgd(m), "fedporx"),
    "give steps_per_epoch": lambda m: optim.wrap(m, sgd(m), "postlocal"),
    "only right for SGD": lambda m: optim.wrap(m, torch.optim.Adam(m.parameters()), "scaffold").step(),
    "reset each round": lambda m: optim.wrap(m, sgd(m, momentum=0.9), "fednova", keep_momentum=True).step(),
    "outside the model": lambda m: optim.wrap(m[0], sgd(m), "localsgd"),
    "frozen or absent": unfreeze_later,
    "wrapped already": lambda m: optim.wrap(m, optim.LocalSGD(m, lr=0.1, tau=2), "fedavg"),
    "not saved by a fedsim": lambda m: optim.LocalSGD(m, lr=0.1, tau=2).load_state_dict(sgd(m).state_dict()),
    "same model and algorithm": lambda m: optim.wrap(m, sgd(m), "scaffold").load_state_dict(
        optim.wrap(m, sgd(m), "fedavg").state_dict()
    ),
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse_is_refused_with_its_cause(ranks, words):
    def misuse(rank):
        with pytest.raises(ValueError) as refusal:
            MISUSES[words](normed())
        return str(refusal.value)

    assert all(words in message for message in ranks.call(misuse))


def test_without_a_group_the_error_says_what_to_call():
    with pytest.raises(fedsim.BadInput, match="init_process_group"):
        optim.LocalSGD(bare(), lr=0.1, tau=2)


CURVATURES, OPTIMA = torch.tensor([[1.0, 3], [4, 0.5]]).double(), torch.tensor([[1.0, -2], [-1, 3]]).double()


def on_quadratics(algorithm, samples, rank):
    """Rank 0 takes 3 steps a round, and rank 1 takes 8."""
    model = nn.ParameterList([torch.zeros(2).double()])
    optimizer = optim.wrap(model, sgd(model), algorithm, samples=samples and samples[rank])
    for _ in range(150):
        for _ in range((3, 8)[rank]):
            model[0].grad = CURVATURES[rank] * (model[0].detach() - OPTIMA[rank])
            optimizer.step()
        optimizer.average()
    return model[0].detach()


def test_on_unlike_quadratics_only_corrected_algorithms_reach_the_optimum(ranks):
    optimum = (CURVATURES * OPTIMA).sum(0) / CURVATURES.sum(0)
    for algorithm in ("scaffold", FedDyn(alpha=0.5)):
        torch.testing.assert_close(ranks.call(partial(on_quadratics, algorithm, None))[0], optimum)
    w = torch.tensor([[0.25], [0.75]]) * (1 - (1 - 0.1 * CURVATURES) ** torch.tensor([[3], [8]]))
    stops_at = ranks.call(partial(on_quadratics, "fedavg", (10, 30)))[0]
    torch.testing.assert_close(stops_at, (w * OPTIMA).sum(0) / w.sum(0))


def steps_under(schedule, model, optimizer, rank, steps):
    """`schedule` makes the scheduler."""
    scheduler = schedule(optimizer)
    for step in range(steps):
        train(model, optimizer, rank, [step])
        scheduler.step(*([1.0] if isinstance(scheduler, schedulers.ReduceLROnPlateau) else []))


def by_rule(kind, rates, tau):
    """The papers' rules on two clients with plain SGD. `lr` is the mean of the round's `rates`."""
    models = [bare(), bare()]
    z = parameters_to_vector(bare().parameters()).detach()
    u = 0
    for start in range(0, len(rates), tau):
        x = []
        for rank, model in enumerate(models):
            for step in range(start, start + tau):
                model.zero_grad()
                loss(model, rank, step).backward()
                torch.optim.SGD(model.parameters(), rates[step]).step()
            x.append(parameters_to_vector(model.parameters()).detach())
        if kind is Overlap:
            x = [0.4 * own + 0.6 * z for own in x]
        lr = sum(rates[start : start + tau]) / tau
        u = 0.7 * u + (z - sum(x) / 2) / lr
        z = z - lr * u
        for model, own in zip(models, x, strict=True):
            vector_to_parameters((own if kind is Overlap else z).clone(), model.parameters())
    return snapshot(models[0])


@pytest.mark.parametrize("kind", [LocalSGD, Overlap])
@pytest.mark.parametrize(
    "rates",
    [[0.1, 0.1, 0.001, 0.001, 0.2, 0.2, 0.05, 0.05], [0.1, 0.2, 0.1, 0.0, 0.0, 0.3, 0.1, 1e-6]],
    ids=["constant within rounds", "changing"],
)
def test_global_momentum_is_the_papers_rule_at_the_rounds_mean_rate(ranks, kind, rates):
    def loop(rank):
        model = bare()
        algorithm = Overlap(gmf=0.7, alpha=0.6) if kind is Overlap else LocalSGD(gmf=0.7)
        optimizer = optim.wrap(model, sgd(model), algorithm, tau=2)
        for step, rate in enumerate(rates):
            optimizer.param_groups[0]["lr"] = rate
            train(model, optimizer, rank, [step])
        return snapshot(model)

    assert_same(ranks.call(loop)[0], by_rule(kind, rates, 2))


SCHEDULES = {
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 32),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.05, total_steps=65),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=8),
    "pauses": lambda o: schedulers.LambdaLR(o, lambda step: float(step % 27 > 17)),
    "nearly pauses": lambda o: schedulers.LambdaLR(o, lambda step: 1e-12 if 8 < step < 25 else 1),
    "underflow": lambda o: schedulers.ExponentialLR(o, 0.15),
    "one group waits": lambda o: schedulers.LambdaLR(o, [lambda step: 1e-4 if step < 24 else 1, lambda _: 1]),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_scheduler_makes_the_weights_leap(ranks, schedule):
    def loop(rank):
        distances = []
        for algorithm in (LocalSGD(gmf=0.5), Overlap(gmf=0.7, alpha=0.6), "fednova"):
            if algorithm == "fednova" and schedule == "one group waits":
                continue
            model = bare().float()
            groups = [{"params": layer.parameters()} for layer in (model[0], model[-1])]
            optimizer = optim.wrap(model, torch.optim.SGD(groups, 0.05), algorithm, tau=8)
            steps_under(SCHEDULES[schedule], model, optimizer, rank, 64)
            distances.append(float((model[-1].weight - bare()[-1].weight).abs().max().detach()))
        return distances

    assert all(0 < distance < 1 for distance in ranks.call(loop)[0])


def test_reach_follows_a_momentum_that_cycles(ranks):
    class Gradient(fedsim.Algorithm):
        needs_reach = True

        def send(self, clients, server):
            return {"delta": (server.x - clients.x) / clients.reach}

    def loop(rank):
        model = nn.ParameterList([torch.zeros(1).double()])
        inner = sgd(model, momentum=0.9, nesterov=True)
        optimizer = optim.wrap(model, inner, Gradient, tau=6, keep_momentum=False)
        scheduler = schedulers.OneCycleLR(optimizer, 0.1, total_steps=8, base_momentum=0.3)
        for _ in range(6):
            model[0].grad = torch.full((1,), 3.0).double()
            optimizer.step()
            optimizer.average()
            scheduler.step()
        return model[0].item()

    assert ranks.call(loop) == pytest.approx([3, 3], abs=1e-12)


def test_a_rank_that_skipped_a_whole_round_does_not_lengthen_fednovas_step(ranks):
    def loop(rank):
        model = nn.ParameterList([torch.zeros(1).double()])
        optimizer = optim.wrap(model, sgd(model), "fednova")
        if rank == 0:
            model[0].grad = torch.ones(1).double()
            optimizer.step()
        optimizer.average()
        return model[0].item()

    assert ranks.call(loop) == pytest.approx([-0.05, -0.05])


def test_lbfgs_gets_the_closure_and_each_of_its_gradients_is_corrected(ranks):
    """FedProx's local problem, (x - 1)^2 / 2 + mu * x^2 / 2, has its optimum at 1 / (1 + mu)."""

    def solve(rank):
        model = nn.ParameterList([torch.zeros(1).double()])
        optimizer = optim.wrap(model, torch.optim.LBFGS(model.parameters()), FedProx(mu=3))

        def closure():
            optimizer.zero_grad()
            value = (model[0] - 1).square().sum() / 2
            value.backward()
            return value

        return optimizer.step(closure).item(), model[0].item()

    assert ranks.call(solve)[0] == pytest.approx((0.5, 0.25))


def load(model):
    model.load_state_dict(
        {key: (value + 1).cos().to(value.dtype) for key, value in normed().state_dict().items()}
    )


def initialise_through_data(model):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data.normal_(generator=generator)


@pytest.mark.parametrize("algorithm", ["overlap", "cocod", "diloco", "fedprox", "scaffold", "sync"])
@pytest.mark.parametrize(("change", "before"), [(load, 0), (initialise_through_data, 0), (load, 4)])
def test_weights_that_change_after_wrap_are_the_new_start(ranks, algorithm, change, before):
    def both(rank):
        early, late = normed(), normed()
        change(early)
        optimizers = [optim.wrap(model, sgd(model), algorithm, tau=2) for model in (early, late)]
        train(late, optimizers[1], rank, range(before))
        change(late)
        return [train(m, o, rank, range(6)) for m, o in zip((early, late), optimizers, strict=True)]

    for early, late in ranks.call(both):
        assert_same(late, early)


def test_weights_that_are_replaced_within_a_round_are_the_global_model_at_once(ranks):
    def loop(rank):
        model = normed()
        train(model, optimizer := optim.wrap(model, sgd(model), "diloco", tau=4), rank, range(6))
        load(model)
        loaded = snapshot(model)
        with optimizer.global_model():
            return snapshot(model), loaded

    assert_same(*ranks.call(loop)[1], 0)


def test_a_constraint_is_part_of_the_step_wherever_it_is_applied(ranks):
    def loop(late, rank):
        model = bare()
        optimizer = optim.wrap(model, sgd(model), "diloco", tau=3)
        for step in range(8):
            loss(model, rank, step).backward()
            optimizer.step()
            optimizer.zero_grad()
            if late:
                optimizer.average()
            if step % 3 != 2:
                model[-1].weight.data.clamp_(-0.2, 0.2)
            if not late:
                optimizer.average()
        return snapshot(model)

    assert_same(ranks.call(partial(loop, True))[1], ranks.call(partial(loop, False))[1], 0)


@pytest.mark.parametrize(("algorithm", "before"), [("overlap", 0), ("diloco", 0), ("fedavg", 4)])
def test_a_layer_that_is_frozen_after_wrap_stays_put(ranks, algorithm, before):
    def loop(rank):
        model = bare()
        optimizer = optim.wrap(model, sgd(model), algorithm, tau=2)
        frozen = train(model, optimizer, rank, range(before))["0.weight"]
        model[0].requires_grad_(False)
        return train(model, optimizer, rank, range(6))["0.weight"].equal(frozen)

    assert ranks.call(loop) == [True, True]


def test_a_state_saved_while_the_global_model_is_on_loan_holds_this_ranks_own(ranks):
    def loop(rank):
        model, other = normed(), normed()
        optimizer = optim.OverlapLocalSGD(model, lr=0.1, tau=2)
        own = train(model, optimizer, rank, range(3))
        with optimizer.global_model():
            state = optimizer.state_dict()
        optim.OverlapLocalSGD(other, lr=0.1, tau=2).load_state_dict(state)
        return snapshot(other), own

    assert_same(*ranks.call(loop)[1], 0)


@pytest.mark.parametrize("algorithm", stored_optim.ALGORITHMS)
def test_a_state_saved_by_the_first_release_goes_on_as_it_did_there(ranks, algorithm):
    stored = torch.load(stored_optim.PATH, weights_only=True)

    def resume(rank):
        model, optimizer = stored_optim.make(algorithm)
        optimizer.load_state_dict(stored[rank][algorithm]["state"])
        return stored_optim.train(model, optimizer, rank, stored_optim.AFTER)

    for rank, found in enumerate(ranks.call(resume)):
        assert_same(found, stored[rank][algorithm]["end"])


def test_a_script_that_ends_with_an_average_in_flight_exits_cleanly(tmp_path):
    """Rank 1 joins the average only when rank 0 has run off the end of the script.

    Python aborts if the average ends just as it shuts down, so rank 0 must wait before that begins.
    """
    script = f"""
import atexit, os, pathlib, time

ended, joined = pathlib.Path("{tmp_path}/ended"), pathlib.Path("{tmp_path}/joined")
# Registered first, it runs last.
atexit.register(lambda: print(joined.exists(), end=""))

import torch, torch._dynamo, torch.distributed as dist
from fedsim.optim import OverlapLocalSGD

rank = int(os.fork() == 0)
dist.init_process_group("gloo", init_method="file://{tmp_path}/group", rank=rank, world_size=2)
optimizer = OverlapLocalSGD(torch.nn.Linear(2, 2), lr=0.1, tau=1)
if rank == 1:
    while not ended.exists():
        time.sleep(0.01)
    time.sleep(0.5)
    joined.touch()
optimizer.average()
ended.touch()
"""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout) == (0, "TrueTrue"), done.stderr
    assert "terminate" not in done.stderr and "Traceback" not in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_destroying_the_group_leaves_no_thread_of_gloos_to_abort_pythons_exit(tmp_path):
    script = f"""
import pathlib, torch, torch.distributed as dist
from fedsim.optim import LocalSGD

def gloo_threads():
    return sum("gloo" in file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm"))

dist.init_process_group("gloo", init_method="file://{tmp_path}/group", rank=0, world_size=1)
optimizer = LocalSGD(torch.nn.Linear(2, 2), lr=0.1, tau=1)
optimizer.average()
assert gloo_threads()
dist.destroy_process_group()
assert not gloo_threads()
"""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=300)


def held_back(kind, folder, patience):
    """`kind`, with rank 1 staying out of the second average while it watches rank 0's third round.

    The file `seen` gets an x for each step that rank 0 took while that average could not finish.
    """

    class HeldBack(kind):
        def correct(self, clients, server):
            if server.round == 2 and dist.get_rank() == 0:
                with (folder / "steps").open("a") as steps:
                    steps.write("x")

        def send(self, clients, server):
            if server.round == 1 and dist.get_rank() == 1:
                deadline, steps = time.monotonic() + patience, folder / "steps"
                while time.monotonic() < deadline and not (steps.exists() and steps.read_text() == "xxx"):
                    time.sleep(0.01)
                (folder / "seen").write_text(steps.read_text() if steps.exists() else "")
            return super().send(clients, server)

    return HeldBack


# A blocking average can never be overtaken, so its patience decides nothing but the test's length.
ORDERS = pytest.mark.parametrize(("kind", "patience", "seen"), [(Overlap, 60, "xxx"), (LocalSGD, 0.5, "")])


@ORDERS
def test_only_an_overlapped_average_runs_behind_the_next_steps(ranks, tmp_path, kind, patience, seen):
    def loop(rank):
        model = bare()
        train(
            model, optim.wrap(model, sgd(model), held_back(kind, tmp_path, patience), tau=3), rank, range(12)
        )

    ranks.call(loop)
    assert (tmp_path / "seen").read_text() == seen


@ORDERS
def test_the_same_holds_in_the_simulator(tmp_path, kind, patience, seen):
    data, algo = write_data(tmp_path / "data.npz", EQUAL[:2]), held_back(kind, tmp_path, patience)
    fedsim.run(**BASE, algo=algo, dataset=data, model=bare, tau=3, checkpoint_every=1e6, out=tmp_path / "run")
    assert (tmp_path / "seen").read_text() == seen


def test_the_example_learns_under_torchrun(tmp_path):
    example = ROOT / "examples" / "own_loop.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    launcher += ["--local-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(
        [*launcher, example], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1].rstrip("%")) > 85
    assert torch.load(tmp_path / "model.pt", weights_only=True)["1.num_batches_tracked"] == 200
