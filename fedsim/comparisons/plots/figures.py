"""The style and saving of every figure, and the picture of a partition."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedsim.comparisons.files import Place, writing
from fedsim.errors import require

# Okabe and Ito's colours, which stay apart under colour blindness, less the yellow; then four more.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222"),
    *("#7B3294", "#8C510A", "#999933", "#882255"),
)
SUFFIXES = (".png", ".pdf", ".svg")
_PIXELS_PER_INCH = 96

_STYLE: Any = {
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.fonttype": "none",
    "text.parse_math": False,  # a $ in a user's name is a $
    "text.usetex": False,
}


@contextmanager
def style() -> Iterator[None]:
    """Draw and save inside this."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class StyledFigure(Figure):
    """Keeps the style when a user saves it, and shows itself in a notebook that has not imported pyplot."""

    def savefig(self, *arguments: Any, **keywords: Any) -> None:
        with style():
            super().savefig(*arguments, **keywords)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue(), {"width": round(_PIXELS_PER_INCH * self.get_figwidth())}


def check_suffix(path: Path) -> None:
    require(path.suffix.lower() in SUFFIXES, f"cannot draw {path}: end its name in {', '.join(SUFFIXES)}")


def save(figure: Figure, path: Place) -> None:
    check_suffix(Path(path))
    with style(), writing(path) as temporary:
        figure.savefig(temporary)


def clipped(text: str, width: int) -> str:
    """`text` without its middle if it is too long: the ends of names and paths say the most."""
    if len(text) <= width:
        return text
    half = width // 2
    return text[:half] + "…" + text[1 - half :]


def draw_partition(counts: np.ndarray, class_names: Sequence[str], path: Place) -> None:
    """Save a picture of the [clients, classes] sample counts."""
    with style():
        save(partition_figure(counts, class_names), path)


def partition_figure(counts: np.ndarray, class_names: Sequence[str]) -> Figure:
    """Each client's size, above its mix of classes."""
    clients, classes = counts.shape
    sizes = counts.sum(axis=1)
    shares = counts / np.maximum(sizes, 1)[:, None]
    # More clients than pixels would blur into a uniform grey unless like ones are neighbours.
    crowded = clients > 100
    if crowded:
        order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
        sizes = sizes[order]
        shares = shares[order]

    height = np.clip(0.27 * classes, 1.2, 5.5)
    figure = Figure(figsize=(np.clip(3.2 + 0.5 * clients, 4.6, 9), height + 1.6))
    above, mix = figure.subplots(2, 1, sharex=True, height_ratios=(1, height))
    if clients <= 100:
        above.bar(range(clients), sizes, color=COLOURS[0])
    else:
        above.fill_between(np.arange(clients), sizes, step="mid", color=COLOURS[0], lw=0.3, rasterized=True)
    above.set(ylabel="samples", ylim=(0, None))
    above.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    above.tick_params(bottom=False)

    top = min(1.0, max(shares.max(), 2 / classes))
    columns = np.linspace(0, clients, min(clients, 1000), endpoint=False).astype(int)
    means = np.add.reduceat(shares, columns) / np.diff([*columns, clients])[:, None]
    extent = (-0.5, clients - 0.5, classes - 0.5, -0.5)
    image = mix.imshow(
        means.T, cmap="Blues", vmin=0, vmax=top, aspect="auto", extent=extent, interpolation="none"
    )
    figure.colorbar(image, ax=mix, label="share of the client", format=PercentFormatter(1, 0), pad=0.02)
    ticks = range(0, classes, math.ceil(classes / 30))
    mix.set_yticks(ticks, [clipped(str(class_names[index]), 22) for index in ticks])
    mix.set(
        xlabel=f"{clients:,} clients, sorted by their largest class" if crowded else "client", ylabel="class"
    )
    mix.xaxis.set_major_locator(MaxNLocator(8 if clients > 20 else 21, integer=True, steps=[1, 2, 5, 10]))
    if clients <= 16 and classes <= 20:
        for client, label in zip(*counts.nonzero(), strict=True):
            ink = "white" if shares[client, label] > 0.55 * top else "#222222"
            mix.text(client, label, str(counts[client, label]), ha="center", va="center", size=7.5, color=ink)
    return figure
