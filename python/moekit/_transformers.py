"""experts_implementation="moekit": transformers routes, and hands the experts' work to the library."""

import inspect
from typing import Any

import torch
from torch import Tensor

from .config import Activation, Expert, ExpertWeights, Routing
from .stages import apply_experts

# By the name of the module's class or of the function.
_ACTIVATIONS: dict[str, Activation] = {
    "SiLUActivation": "silu",
    "SiLU": "silu",
    "silu": "silu",
    "ReLU": "relu",
    "ReLUSquaredActivation": "squared_relu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}

# The classes with an _apply_gate of their own: what it computes, and the attributes with its limit and alpha.
_OWN_GATES: dict[str, tuple[Activation, tuple[str, ...]]] = {
    "GptOssExperts": ("clamped_silu", ("limit", "alpha")),
    "OpenAIPrivacyFilterExperts": ("clamped_silu", ("limit", "alpha")),
    "MiniMaxM3VLExperts": ("clamped_silu", ("swiglu_limit", "swiglu_alpha")),
    "DeepseekV4Experts": ("limited_silu", ("limit",)),
    "Glm5NextTextExperts": ("limited_silu", ("swiglu_limit",)),
    "HYV4Experts": ("limited_silu", ("swiglu_limit",)),
}

# transformers 5.17 has the first four. Others that a later version adds are noted with their defaults.
_KNOWN_FLAGS = ("is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm")
_unknown_flags: dict[str, object] = {}


def _activation_of(module: Any) -> Activation:
    name = getattr(module.act_fn, "__name__", type(module.act_fn).__name__)
    if name not in _ACTIVATIONS:
        raise NotImplementedError(
            f"moekit does not have {type(module).__name__}'s activation, {name}; "
            f"it has {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


@torch.compiler.assume_constant_result
def _gating_of(kind: Any) -> str:
    return getattr(kind._apply_gate, "__qualname__", type(kind._apply_gate).__name__)


def _expert_of(module: Any) -> Expert:
    for name, default in _unknown_flags.items():
        if getattr(module, name, default) != default:
            raise NotImplementedError(f"moekit does not know {type(module).__name__}'s flag {name}")
    layout = {
        "transposed": module.is_transposed,
        "interleaved": module.has_gate and not module.is_concatenated,
    }
    gating = "a patched _apply_gate" if "_apply_gate" in module.__dict__ else _gating_of(type(module))
    if not module.has_gate or gating == "_default_apply_gate":
        return Expert(_activation_of(module), module.has_gate, **layout)
    owner = gating.removesuffix("._apply_gate")
    # DeepSeek-V4 puts its limits around whichever activation its config names.
    if owner not in _OWN_GATES or (owner == "DeepseekV4Experts" and _activation_of(module) != "silu"):
        raise NotImplementedError(f"moekit does not have the activation that {gating} computes")
    activation, attributes = _OWN_GATES[owner]
    return Expert(activation, True, *[getattr(module, name) for name in attributes], **layout)


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    first = "gate_up_proj" if self.has_gate else "up_proj"
    biases = (getattr(self, f"{first}_bias"), self.down_proj_bias) if self.has_bias else ()
    weights = ExpertWeights(getattr(self, first), self.down_proj, *biases)
    # Some models keep their norms in float32, and with them the tokens.
    x = hidden_states.to(weights.up.dtype)
    config = _expert_of(self)
    if not getattr(self, "has_post_expert_norm", False):
        return apply_experts(x, Routing(top_k_index, top_k_weights), weights, config).to(hidden_states.dtype)

    # The norm comes before the weighted sum, so each choice goes through as a token of its own.
    ids, experts = top_k_index.reshape(-1, 1), len(weights.up)
    rows = x.repeat_interleave(top_k_index.shape[1], dim=0)
    rows = apply_experts(rows, Routing(ids, torch.ones_like(ids)), weights, config)
    rows = self._apply_post_expert_norm(rows, ids[:, 0].clamp(0, experts - 1))
    terms = rows.unflatten(0, top_k_index.shape) * top_k_weights.where(top_k_index < experts, 0)[..., None]
    return terms.sum(1).to(hidden_states.dtype)


def register() -> None:
    try:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation
    except ImportError:
        return  # transformers is optional.
    for name, flag in inspect.signature(use_experts_implementation).parameters.items():
        if name not in ("experts_class", "experts_interface", *_KNOWN_FLAGS):
            _unknown_flags[name] = flag.default
    ALL_EXPERTS_FUNCTIONS.register("moekit", experts_forward)
