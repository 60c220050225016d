"""The compressors and robust rules alone, against independent answers, and what the settings refuse."""

import numpy as np
import pytest
import torch
from torch import nn

from fedsim.errors import BadInput
from fedsim.exchange import compress, robust
from fedsim.exchange.message import MessageLayout
from fedsim.exchange.uplink import Uplink, When
from fedsim.settings.run import resolve
from fedsim.settings.stages import StageSettings
from fedsim.state.layout import Layout

WEIGHTS = 30 * 20 + 30 + 3 * 30 + 3


def uplink(shapes=None, **settings):
    layout = Layout(nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 3)), lambda module: False)
    shapes = {name: torch.Size(shape) for name, shape in (shapes or {"delta": [WEIGHTS]}).items()}
    return Uplink("round", MessageLayout(shapes, statistics={}), StageSettings(**settings), layout, 4, 0)


def sender(link, clients):
    """A function that sends rows for these clients, whose state lasts from one call to the next."""
    state = {key: row.repeat(len(clients), 1) for key, row in link.state.items()}
    return lambda rows, number=0: link.transmit({"delta": rows}, np.array(clients), state, When(number))[
        "delta"
    ]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def combine(spec, rows, shares=None):
    shares = np.full(len(rows), 1 / len(rows)) if shares is None else shares
    return robust.combine(spec, list(rows), shares, lambda tensor: tensor).numpy()


@pytest.mark.parametrize(
    ("spec", "size"),
    [
        (None, 2892),
        ("bf16", 1446),
        ("quantize:3", 272 + 8),  # 2,169 bits and two scales
        ("topk:0.01", 7 * 4 + 9),  # seven floats and seven 10-bit indices
        ("topk:0.5", 362 * 4 + 91),  # a mask of 723 bits is smaller than the indices
        ("topk:1", 2892),
        ("lowrank:2", 4 * (2 * 50 + 30 + 2 * 33 + 3)),
        ("lowrank:3", 4 * (3 * 50 + 30 + 90 + 3)),  # the factors of 3 x 30 would be larger than it
        ("lowrank:50", 2892),
    ],
)
def test_encoded_bytes(spec, size):
    assert uplink(compress=spec).nbytes == size
    assert uplink({"a": [WEIGHTS], "b": [WEIGHTS], "count": [1]}, compress=spec).nbytes == 2 * size + 4


@pytest.mark.parametrize("spec", ["bf16", "quantize:1", "quantize:4", "topk:0.1", "lowrank:1", "lowrank:50"])
def test_error_feedback_loses_nothing_and_stays_bounded(spec):
    send, rows = sender(uplink(compress=spec), [0, 1]), normal(2, WEIGHTS)
    kept = rows.clone()
    mean = sum(send(rows, number) for number in range(300)) / 300
    assert torch.equal(rows, kept)
    assert (mean - rows).norm() < 0.05 * rows.norm()


@pytest.mark.parametrize("feedback", [True, False])
@pytest.mark.parametrize("spec", ["bf16", "quantize:2", "topk:0.1", "lowrank:2"])
def test_a_client_is_compressed_alike_in_any_wave_and_zeros_stay_zeros(spec, feedback):
    link, rows = uplink(compress=spec, error_feedback=feedback), normal(3, WEIGHTS)
    rows[0] = 0
    together, alone = sender(link, [0, 2, 3]), sender(link, [3])
    for number in range(2):
        decoded = together(rows, number)
        torch.testing.assert_close(decoded[2:], alone(rows[2:], number))
        assert not decoded[0].any()


@pytest.mark.parametrize("bits", [1, 2, 8])
def test_quantisation_is_unbiased_and_fits_its_bits(bits):
    row, draws = normal(1, 600), 4000
    decoded = compress.Quantize(600, bits, False).apply(row.repeat(draws, 1), None, iter(range(draws)))
    assert len(decoded[:, :512].unique()) <= 2**bits and len(decoded[:, 512:].unique()) <= 2**bits
    spacing = 2 * row.abs().max() / (2**bits - 1)
    assert (decoded - row).abs().max() <= spacing * 1.001
    assert (decoded.mean(0) - row).abs().max() < 5 * spacing / 2 / draws**0.5


@pytest.mark.parametrize("count", [1, 7, 99, 100])
def test_top_k_keeps_exactly_the_largest_even_with_ties(count):
    rows = torch.stack([normal(100), normal(100).sign(), (2 * normal(100)).round() + 0.5])
    decoded = compress.TopK(100, count).apply(rows, None, iter(()))
    assert ((decoded == 0) | (decoded == rows)).all() and ((decoded != 0).sum(1) == count).all()
    assert torch.equal(decoded.abs().topk(count).values, rows.abs().topk(count).values)


@pytest.mark.parametrize("broken", [1, 50])
def test_top_k_does_not_hide_a_nan(broken):
    rows = normal(1, 100)
    rows[0, -broken:] = torch.nan
    assert compress.TopK(100, 5).apply(rows, None, iter(())).isnan().any()


def test_low_rank_reaches_the_truncated_svd_and_sends_biases_whole():
    send, rows = sender(uplink(compress="lowrank:2", error_feedback=False), [0]), normal(1, WEIGHTS)
    decoded = [send(rows) for _ in range(300)][-1][0]
    left, sizes, right = np.linalg.svd(rows[0, :600].view(30, 20).numpy())
    np.testing.assert_allclose(decoded[:600].view(30, 20), left[:, :2] * sizes[:2] @ right[:2], atol=1e-3)
    assert torch.equal(decoded[600:630], rows[0, 600:630])


@pytest.mark.parametrize("count", [*range(1, 20), 33, 50, 128, 129])
def test_median_and_trimmed_mean(count):
    rows = normal(count, 9000 if count == 5 else 300, seed=count)
    np.testing.assert_allclose(combine("median", rows), np.median(rows, 0), atol=1e-6)
    middle = np.sort(rows, 0)[count // 4 : count - count // 4]
    np.testing.assert_allclose(combine("trimmed:0.25", rows), middle.mean(0), atol=1e-6)


def test_the_trimmed_mean_weights_what_is_left_and_the_median_does_not():
    rows, shares = torch.tensor([[9.0, 1], [1, 2], [2, -7], [-5, 4]]), np.array([0.7, 0.1, 0.15, 0.05])
    np.testing.assert_allclose(combine("trimmed:0.25", rows, shares), [1.6, 1.125], rtol=1e-6)
    np.testing.assert_allclose(combine("trimmed:0", rows, shares), shares @ rows.numpy(), atol=1e-6)
    np.testing.assert_allclose(combine("median", rows, shares), [1.5, 1.5])


# The offset stands for an algorithm that sends whole models, which are close to each other.
@pytest.mark.parametrize(("offset", "outlier"), [(0, 1), (0, 1e30), (3000, 1)])
@pytest.mark.parametrize("seed", range(4))
def test_krum_and_the_geometric_median(seed, offset, outlier):
    rows = normal(10, 40, seed=seed) + offset
    rows[:3] *= outlier
    points = rows.double().numpy()
    distances = np.sort(np.square(points[:, None] - points).sum(2))
    np.testing.assert_array_equal(combine("krum:0.3", rows), points[distances[:, 1:6].sum(1).argmin()])
    # At the geometric median, the unit vectors towards the points cancel.
    towards = points - combine("geomedian", rows)
    assert np.linalg.norm((towards / np.linalg.norm(towards, axis=1, keepdims=True)).sum(0)) < 0.01


@pytest.mark.parametrize("spec", ["median", "trimmed:0.4", "krum:0.2", "geomedian"])
@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("size", [0, 1])
def test_equal_messages_give_that_message(spec, count, size):
    row = size * normal(1, 7)
    np.testing.assert_allclose(combine(spec, row.repeat(count, 1)), row[0], rtol=1e-6)


def test_faulty_clients_flip_or_replace_their_messages():
    rows = normal(4, WEIGHTS)
    flipped = sender(uplink(faulty=0.5, fault_scale=3), range(4))(rows)
    liars = (flipped != rows).any(1)
    assert liars.sum() == 2 and torch.equal(flipped[liars], -3 * rows[liars])
    noisy = sender(uplink(faulty=0.5, fault="noise", fault_scale=3), range(4))(rows)
    assert torch.equal(noisy[~liars], rows[~liars])
    np.testing.assert_allclose(noisy[liars].norm(dim=1) / rows[liars].norm(dim=1), 3, rtol=0.1)
    assert torch.cosine_similarity(noisy[liars], rows[liars]).abs().max() < 0.15


def test_a_long_message_is_clipped_to_the_bound_and_no_further():
    rows = normal(2, 2_000_000) * torch.tensor([[1.0], [1e-6]])
    sent = sender(uplink({"delta": [2_000_000]}, dp_clip=1.0, dp_noise=0.0), [0, 1])(rows)
    assert float(sent[0].double().norm()) == pytest.approx(1, abs=1e-6)
    assert torch.equal(sent[1], rows[1])


PRIVATE = {"dp_clip": 1.0, "dp_noise": 0.0}


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"compress": "top_k:5"}, "fraction"),
        ({"compress": "quantize:0"}, "1 to 16"),
        ({"compress": "quantize:2.5"}, "1 to 16"),
        ({"compress": "lowrank:inf"}, "lowrank:RANK"),
        ({"compress": "topk:nan"}, "fraction"),
        ({"compress": "zip"}, "unknown compressor"),
        ({"aggregate": "trimmed:0.5"}, "below 0.5"),
        ({"aggregate": "median:2"}, "no number"),
        ({"aggregate": "trimmed:0.2", "clients": 20, "cohort": 4}, "trims none"),
        ({"faulty": 0.1}, "none of them"),
        ({"algo": "scaffold", "aggregate": "median"}, "tracks the sum"),
        ({"algo": "feddyn", "compress": "topk", "error_feedback": False}, "pile up"),
        ({"algo": "overlap", "client_dropout": 0.1}, "every client"),
        ({"dp_noise": 1.0}, "--dp-clip"),
        ({"dp_clip": 1.0}, "--dp-noise"),
        (PRIVATE | {"dp_epsilon": 1.0}, "not both"),
        (PRIVATE | {"aggregate": "median"}, "calibrated to a mean"),
        (PRIVATE | {"weighting": "samples"}, "uniform"),
        (PRIVATE | {"algo": "overlap"}, "no noise covers"),
        (PRIVATE | {"algo": "fedbn"}, "no noise covers"),
        (PRIVATE | {"algo": "scaffold"}, "tracks the sum"),
        (PRIVATE | {"algo": "postlocal"}, "once a round"),
    ],
)
def test_refusals(given, reason):
    with pytest.raises(BadInput, match=reason):
        resolve(given)
