"""The flags that size a built-in model, and those that adapt a pretrained one."""

from dataclasses import dataclass
from typing import Literal

from fedsim.errors import require
from fedsim.util.extras import require_extra
from fedsim.util.fields import at_least, at_most, flag, positive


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


@dataclass(frozen=True)
class PretrainedSettings:
    """Pretrained models and LoRA"""

    lora: int | None = None
    """Freeze the model, and train its head and adapters of this rank."""
    lora_alpha: float | None = None
    """An adapter's output is scaled by this over the rank (default: the rank)."""
    lora_targets: str | None = None
    """The layers to adapt, by the ends of their names, such as: "q_lin v_lin" (default: all dense ones)."""
    lora_method: Literal["fedit", "ffa"] | None = None
    """fedit (the default) trains and averages both factors; ffa freezes the first, so the mean is exact."""
    model_image_size: int | None = None
    """The side to which images are resized for an hf: or timm: model (default: the model's own)."""

    def __post_init__(self) -> None:
        positive(self, "lora", "lora_alpha", "model_image_size")
        at_most(self, 4_096, "lora", "model_image_size")
        if self.lora:
            require_extra("peft", "--lora")
        for name in ("lora_alpha", "lora_targets", "lora_method"):
            require(self.lora or getattr(self, name) is None, f"{flag(name)} goes with --lora RANK")

    @property
    def targets(self) -> list[str]:
        return (self.lora_targets or "").replace(",", " ").split()
