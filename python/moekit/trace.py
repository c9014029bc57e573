"""Records which experts a model's tokens choose, for `moekit bench` and `moekit cost`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import _native
from ._lending import lend
from .layer import MoE, MoEOutput


class Trace:
    """The choices of a model's MoE layers, in the order of the calls."""

    def __init__(self, layers: list[str]) -> None:
        self._calls: dict[str, list[Tensor]] = {name: [] for name in layers}
        self._mask: object = None

    @property
    def layers(self) -> list[str]:
        """The names of the modules that ran. `--layer N` picks the Nth."""
        return [name for name, calls in self._calls.items() if calls]

    @property
    def topk_indices(self) -> Tensor:
        """(layers, tokens, top_k) in int32, without the padding."""
        ids = [torch.cat(self._calls[name]) for name in self.layers]
        if not ids or len(ids[0]) == 0:
            raise ValueError("no token was recorded; call the model inside the `with` block")
        for name, own in zip(self.layers, ids, strict=True):
            if own.shape != ids[0].shape:
                raise ValueError(
                    f"{name} made {list(own.shape)} choices and {self.layers[0]} made {list(ids[0].shape)}, "
                    "which one trace cannot hold; record each part of the model on its own"
                )
        return torch.stack(ids)

    def save(self, path: str | os.PathLike[str]) -> None:
        """A safetensors file, which appears whole or not at all."""
        _native.write_trace(path, lend(self.topk_indices, torch.device("cpu")))

    def _note_mask(self, _model: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self._mask = named.get("attention_mask", arguments[1] if len(arguments) > 1 else None)

    def _add_handed_over(
        self, name: str, _experts: nn.Module, arguments: tuple[Any, ...], named: Any
    ) -> None:
        ids = arguments[1] if len(arguments) > 1 else named["top_k_index"]
        ids = ids.detach().reshape(-1, ids.shape[-1]).to("cpu", torch.int32, copy=True)
        mask = self._mask
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.dim() != 2 or len(ids) % len(mask) != 0:
                raise ValueError(
                    "record_routing finds the padding from an attention_mask of (batch, tokens); "
                    "give one, and generate without a static cache"
                )
            # With a cache, the mask also covers the earlier tokens.
            ids = ids[mask[:, -(len(ids) // len(mask)) :].flatten().cpu() != 0]
        self._calls[name].append(ids)

    def _add_own(self, name: str, _layer: nn.Module, _arguments: object, output: MoEOutput) -> None:
        ids = output.topk_indices.cpu()
        self._calls[name].append(ids[ids[:, 0] >= 0])


@contextmanager
def record_routing(model: nn.Module, path: str | os.PathLike[str] | None = None) -> Iterator[Trace]:
    """Records the calls inside the `with` block, and then saves them to `path` if there is one.

    The model may hold `moekit.MoE` layers, or be one of transformers' with any `experts_implementation`.
    """
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, MoE) or hasattr(module, "is_concatenated")
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} has no moekit.MoE, and no experts with transformers' hook")
    trace = Trace(list(layers))
    with ExitStack() as hooks:
        for name, module in layers.items():
            if not isinstance(module, MoE):
                hook = module.register_forward_pre_hook(
                    partial(trace._add_handed_over, name), with_kwargs=True
                )
            elif module.gate.selection == "token":
                hook = module.register_forward_hook(partial(trace._add_own, name))
            else:
                raise ValueError(
                    "a trace holds the tokens' choices, but with Expert Choice the experts choose"
                )
            hooks.enter_context(hook)
        body = getattr(model, "base_model", model)
        hooks.enter_context(body.register_forward_pre_hook(trace._note_mask, with_kwargs=True))
        yield trace
    if path is not None:
        trace.save(path)
