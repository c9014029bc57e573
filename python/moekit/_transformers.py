"""experts_implementation="moekit": transformers routes, and hands the experts' work to the library."""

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


def _activation_of(module: Any) -> Activation:
    name = getattr(module.act_fn, "__name__", type(module.act_fn).__name__)
    if name not in _ACTIVATIONS:
        raise NotImplementedError(
            f"moekit does not have {type(module).__name__}'s activation, {name}; "
            f"it has {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


@torch.compiler.assume_constant_result
def _gating_of(module: Any) -> str:
    return getattr(module._apply_gate, "__qualname__", type(module._apply_gate).__name__)


def _expert_of(module: Any) -> Expert:
    layout = {
        "transposed": module.is_transposed,
        "interleaved": module.has_gate and not module.is_concatenated,
    }
    gating = _gating_of(module)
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
    return apply_experts(x, Routing(top_k_index, top_k_weights), weights, _expert_of(self)).to(
        hidden_states.dtype
    )


def register() -> None:
    try:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError:
        return  # transformers is optional.
    ALL_EXPERTS_FUNCTIONS.register("moekit", experts_forward)
