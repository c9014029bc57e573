"""Which tokens of a transformers model's call are real."""

from typing import Any

import torch
from torch import Tensor


class Padding:
    def __init__(self, model: Any) -> None:
        ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self._ends = torch.tensor([] if ends is None else ends, dtype=torch.int64, device="cpu")
        self._mask: object = None
        self._finished: Tensor | None = None

    def note(self, _body: object, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        """A hook for the model's body, before each call."""
        named = {**dict(zip(("input_ids", "attention_mask"), arguments, strict=False)), **named}
        self._mask = named.get("attention_mask")
        text = named.get("input_ids")
        cache = named.get("past_key_values", named.get("cache"))  # as later versions of transformers call it
        if text is None or text.shape[-1] != 1 or cache is None or cache.get_seq_length() == 0:
            self._finished = None
            return
        # generate goes on feeding a sequence that has ended, and its mask does not say so.
        ended = torch.isin(text.flatten().cpu(), self._ends)
        if self._finished is not None and self._finished.shape == ended.shape:
            ended |= self._finished
        self._finished = ended

    def real_tokens(self, count: int) -> Tensor:
        real, mask = torch.ones(count, dtype=torch.bool, device="cpu"), self._mask
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.dim() != 2 or count % len(mask) or count > mask.numel():
                raise ValueError(
                    "record_routing finds the padding from an attention_mask of (batch, tokens) that covers "
                    "every token; a static cache, for one, gives none"
                )
            # With a cache, the mask also covers the earlier tokens.
            real = mask[:, -(count // len(mask)) :].flatten().cpu() != 0
        return real if self._finished is None else real & ~self._finished
