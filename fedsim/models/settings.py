"""The flags that size a built-in model."""

from dataclasses import dataclass

from fedsim.errors import require
from fedsim.util.fields import at_least, at_most, positive


@dataclass(frozen=True)
class SizeSettings:
    """The size of gpt, lstm and vit"""

    model_layers: int | None = None
    """Blocks, or an LSTM's layers (default: 4 for gpt, 2 for lstm, 6 for vit)."""
    model_width: int | None = None
    """The length of a token's vector (default: 128, or 256 for lstm)."""
    model_heads: int | None = None
    """Attention heads (default: 4)."""
    model_dropout: float | None = None
    """The chance that a value is dropped in training (default: 0)."""

    def __post_init__(self) -> None:
        positive(self, "model_layers", "model_width", "model_heads")
        at_most(self, 1_000, "model_layers")
        at_most(self, 2**15, "model_width")
        at_least(self, 0, "model_dropout")
        require((self.model_dropout or 0) < 1, "--model-dropout must be below 1")

    @property
    def given(self) -> dict[str, float]:
        """Those that are set, under the names of the models' own arguments."""
        return {name.removeprefix("model_"): value for name, value in vars(self).items() if value is not None}
