"""An LSTM for tokens, or for series of numbers."""

from torch import Tensor, nn

from fedsim.models.layers import last_position
from fedsim.models.samples import Samples

_MOST_CHARACTERS = 256
_CHARACTER_EMBEDDING = 8
_WORD_STD = 0.1
"""Most words are seen too seldom to unlearn a start at PyTorch's usual 1."""


class LSTM(nn.Module):
    """On characters, the default size is that of the Shakespeare model in the FedAvg paper and LEAF.

    For language it scores the next token at every position. For other tasks it gives one row of scores, from
    the last token or time.
    """

    def __init__(self, samples: Samples, layers: int = 2, width: int = 256, dropout: float = 0.0) -> None:
        super().__init__()
        self.is_language = samples.is_language
        self.tokens = None
        features = samples.shape[1] if len(samples.shape) == 2 else 1
        if samples.vocabulary:
            are_words = samples.vocabulary > _MOST_CHARACTERS
            features = width if are_words else _CHARACTER_EMBEDDING
            self.tokens = nn.Embedding(samples.vocabulary, features)
            if are_words:
                nn.init.normal_(self.tokens.weight, std=_WORD_STD)
        self.lstm = nn.LSTM(features, width, layers, batch_first=True, dropout=dropout if layers > 1 else 0)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.head = nn.Linear(width, samples.outputs)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if self.tokens is not None:
            x = self.tokens(x)
        elif not x.is_floating_point():
            x = x.float()
        hidden, _ = self.lstm(x if x.dim() == 3 else x.unsqueeze(2))
        if not self.is_language:
            hidden = last_position(hidden, attention_mask)
        return self.head(self.dropout(hidden))
