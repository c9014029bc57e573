"""The operators that multiply by the experts, with their shapes and gradients."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ._lending import call
from ._routing_ops import WAITS
from ._settings import native_expert, native_gate

WEIGHTS = 7  # the tensors of an ExpertWeights


def _saved_bytes(x: Tensor, ids: Tensor, up: Tensor, shared_up: Tensor | None, gate: str | None) -> int:
    """A bound on the library's saved_bytes that torch.compile can follow. The library checks it."""
    tokens, experts = x.shape[0], up.shape[0]
    rows = ids.numel()
    if gate and (config := native_gate(gate)).capacity_factor > 0:
        share = math.ceil(1024 * min(1, config.capacity_factor * config.top_k / int(experts)))
        rows = experts * (tokens * share // 1024 + 1)
    values = rows * (up.numel() // torch.sym_max(1, experts * x.shape[-1]))
    values += 0 if shared_up is None else tokens * shared_up.shape[0]
    return values * x.element_size() + 4 * (ids.numel() + 3 * tokens + 2 * experts) + 4096


def _empty_outputs(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, ids, _, up, _, _, _, shared_up, _, _, _, _, gate, save = inputs
    saved = x.new_empty(_saved_bytes(x, ids, up, shared_up, gate) if save else 0, dtype=torch.uint8)
    return x.new_empty(x.shape), ids.new_empty(ids.shape if gate else 0), saved


@custom_op("moekit::apply_experts", mutates_args=(), tags=WAITS)
def apply_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    shared_up: Tensor | None,
    shared_down: Tensor | None,
    shared_scale: Tensor | None,
    mask: Tensor | None,
    expert: str,
    gate: str | None,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output; with `gate`, the ids that its capacity kept; and with `save`, the backward pass's bytes."""
    tensors = up, down, up_bias, down_bias, shared_up, shared_down, shared_scale
    y, kept, saved = _empty_outputs(x, ids, weights, *tensors, mask, expert, gate, save)
    # Zeroed, since an operator's results must repeat, and the library leaves gaps.
    outputs = y, kept if gate else None, saved.zero_() if save else None
    call("apply_experts", *outputs, x, ids, weights, tensors, mask, *_native_settings(expert, gate))
    return y, kept, saved


def _native_settings(expert: str, gate: str | None) -> tuple[Any, Any]:
    return native_expert(expert), native_gate(gate) if gate else None


def _empty_gradients(
    _grad: Tensor, _saved: Tensor, x: Tensor, _ids: Tensor, weights: Tensor, *rest: Any
) -> list[Tensor]:
    wanted = zip((x, weights, *rest[:WEIGHTS]), rest[-1], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, needed in wanted if needed]


@custom_op("moekit::apply_experts_backward", mutates_args=(), tags=WAITS)
def apply_experts_backward(
    grad: Tensor,
    saved: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    shared_up: Tensor | None,
    shared_down: Tensor | None,
    shared_scale: Tensor | None,
    mask: Tensor | None,
    expert: str,
    gate: str | None,
    needs: list[bool],
) -> list[Tensor]:
    """The gradients that `needs` asks for, out of those of x, the routing's weights and the experts'."""
    tensors = up, down, up_bias, down_bias, shared_up, shared_down, shared_scale
    if saved.numel() == 0:
        saved = apply_experts(x, ids, weights, *tensors, mask, expert, gate, True)[2]
    results = _empty_gradients(grad, saved, x, ids, weights, *tensors, needs)
    grad_x, grad_weights, *grad_tensors = _spread(results, needs)
    if grad_weights is None:
        grad_weights = weights.new_empty(weights.shape)
    inputs = grad, saved, x, ids, weights, tensors, mask, *_native_settings(expert, gate)
    call("backward_experts", grad_weights, grad_x, grad_tensors, *inputs)
    return results


def _spread(gradients: list[Tensor], needs: list[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if needed else None for needed in needs]


def _keep_for_apply(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.expert, ctx.gate, _ = inputs
    ctx.save_for_backward(output[2], *tensors)
    # Or autograd would make a gradient of zeros as large as the saved bytes.
    ctx.set_materialize_grads(False)


def _apply_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    needs = [ctx.needs_input_grad[0], *ctx.needs_input_grad[2 : 3 + WEIGHTS]]
    grad_x, *rest = _spread(
        apply_experts_backward(grad, *ctx.saved_tensors, ctx.expert, ctx.gate, needs), needs
    )
    return grad_x, None, *rest, None, None, None, None


apply_experts.register_fake(_empty_outputs)
apply_experts.register_autograd(_apply_backward, setup_context=_keep_for_apply)
apply_experts_backward.register_fake(_empty_gradients)


@custom_op("moekit::experts", mutates_args=(), tags=WAITS)
def experts(
    rows: Tensor,
    offsets: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert: str,
) -> Tensor:
    out = rows.new_zeros(rows.shape)
    call(
        "experts", out, rows, offsets, (up, down, up_bias, down_bias, None, None, None), native_expert(expert)
    )
    return out


def owners(offsets: Tensor, rows: int) -> Tensor:
    """A routing's ids that send each row to its expert, and skip the rows that none owns."""
    index = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), index, right=True, out_int32=True)[:, None] - 1


def _keep_for_experts(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.expert = inputs
    ctx.save_for_backward(*tensors)


def _experts_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The stage keeps no pre-activations, so they are made again."""
    rows, offsets, *tensors = ctx.saved_tensors
    ids = owners(offsets, rows.shape[0])
    nothing_saved, ones = ids.new_empty(0, dtype=torch.uint8), ids.new_ones(ids.shape, dtype=torch.float32)
    needs = [*ctx.needs_input_grad[:6], False, False, False]
    inputs = rows, ids, ones, *tensors, None, None, None, None, ctx.expert, None
    return tuple(_spread(apply_experts_backward(grad, nothing_saved, *inputs, needs), needs)[:7])


experts.register_fake(lambda rows, *_: rows.new_empty(rows.shape))
experts.register_autograd(_experts_backward, setup_context=_keep_for_experts)
