"""What other libraries must be told to run on `Stacked` values."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedsim.engine.stacked.tensor import Stacked


@contextmanager
def masks_unread() -> Iterator[None]:
    """In this scope, Hugging Face's models build their attention masks without looking at the values.

    They look only to skip a mask that hides nothing, and not when they are being traced. Clients of one wave
    could disagree on the answer, and on a GPU the host would wait for it, which rules out a graph.
    """
    masking: Any = sys.modules.get("transformers.masking_utils")
    is_tracing = getattr(masking, "is_tracing", None)
    if is_tracing is None:
        yield
        return

    def is_unreadable(tensor: Any = None) -> bool:
        return isinstance(tensor, Stacked) or getattr(tensor, "is_cuda", False) or is_tracing(tensor)

    masking.is_tracing = is_unreadable
    try:
        yield
    finally:
        masking.is_tracing = is_tracing
