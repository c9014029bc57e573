#!/usr/bin/env python3
"""Compares `moekit run` with transformers on a trained model's own hidden states.

Runs the model in float32 on a short text, captures what goes into and comes out of its MoE blocks, and
gives the same inputs to moekit. Flags that are not listed here go to `moekit run`. Exits with 1 if a
token's output is out of tolerance, or if its experts differ other than by a near-tie.

example: bench/compare_checkpoint.py ibm-granite/granite-3.1-1b-a400m-base --layers 0,12,23 --dtype bf16
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

TEXT = (
    "The ferry left the harbour at 6:40, an hour before sunrise. Most passengers slept, but one of them, "
    "a bridge engineer, checked her figures again: if each cable carries 1,250 kN, then twelve are enough."
)
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {"f32": 2e-5, "f16": 3e-3, "bf16": 2e-2}  # of a token's error over its size, in the 2-norm
NEAR_TIE = 1e-4  # the largest gap between two logits or scores that float32 sums may disagree on


@dataclass
class BlockResult:
    output: Tensor  # (tokens, hidden)
    experts: Tensor  # (tokens, top_k), ascending


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", help="a checkpoint's folder, or its name on huggingface.co")
    parser.add_argument(
        "--layers", type=layer_list, help="such as 0,5; the first, middle and last by default"
    )
    parser.add_argument(
        "--moekit", type=Path, default=Path(__file__).resolve().parents[1] / "build/bin/moekit"
    )
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--text", default=TEXT)
    return parser.parse_known_args()


def layer_list(text: str) -> list[int]:
    return [int(layer) for layer in text.split(",")]


def checkpoint_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.model", "*.txt"]))
    except (OSError, ValueError) as error:
        sys.exit(f"{model} is no folder and cannot be downloaded: {str(error).splitlines()[0]}")


def moe_blocks(model: Any) -> dict[int, Any]:
    """By moekit's layer number, which counts an encoder's blocks and then the decoder's."""
    layers = [*model.encoder.block, *model.decoder.block] if model.config.is_encoder_decoder else model.layers
    return {
        number: module
        for number, layer in enumerate(layers)
        for module in layer.modules()
        if hasattr(module, "experts")
    }


def capture_inputs(model: Any, blocks: dict[int, Any], token_ids: Tensor) -> dict[int, Tensor]:
    seen: dict[Any, Tensor] = {}
    hooks = [
        block.register_forward_pre_hook(lambda module, inputs: seen.update({module: inputs[0].clone()}))
        for block in blocks.values()
    ]
    decoder_inputs = {"decoder_input_ids": token_ids} if model.config.is_encoder_decoder else {}
    model(input_ids=token_ids, use_cache=False, **decoder_inputs)
    for hook in hooks:
        hook.remove()
    return {number: seen[block] for number, block in blocks.items()}


def run_transformers(block: Any, hidden: Tensor) -> BlockResult:
    seen: list[Any] = []
    with block.experts.register_forward_pre_hook(lambda _module, inputs: seen.extend(inputs)):
        output = block(hidden.clone())
    experts = seen[1].argmax(-1) if seen[1].dim() == 3 else seen[1]  # Switch's are one-hot.
    return BlockResult((output[0] if isinstance(output, tuple) else output)[0], experts.sort().values)


def run_moekit(command: list[str], hidden: Tensor) -> BlockResult:
    with tempfile.TemporaryDirectory() as scratch:
        source, target = f"{scratch}/input.safetensors", f"{scratch}/output.safetensors"
        save_file({"hidden_states": hidden.contiguous()}, source)
        done = subprocess.run(
            [*command, "--input", source, "--output", target], capture_output=True, text=True, check=False
        )
        if done.returncode != 0:
            sys.exit(done.stderr.strip() or f"moekit ended with status {done.returncode}")
        result = load_file(target)
        return BlockResult(
            result["output"].flatten(0, -2).double(),
            result["topk_indices"].flatten(0, -2).sort().values.long(),
        )


def choice_scores(block: Any, hidden: Tensor) -> Tensor:
    router = block.gate if hasattr(block, "gate") else block.router
    router = getattr(router, "classifier", router)
    logits = nn.functional.linear(hidden[0], router.weight, getattr(router, "bias", None))
    correction = getattr(router, "e_score_correction_bias", None)
    return logits if correction is None else logits.sigmoid() + correction


def compare_layer(block: Any, hidden: Tensor, command: list[str], dtype: str) -> tuple[str, bool]:
    """Returns the rest of the layer's row in the table, and whether the layer passes."""
    # Both sides get the numbers that `dtype` can hold, so that only their arithmetic differs.
    hidden = hidden.to(DTYPES[dtype]).float()
    for name, weight in block.named_parameters():
        if name.startswith("experts.") or not name.endswith("bias"):  # A router's biases stay float32.
            weight.copy_(weight.to(DTYPES[dtype]))
    expected, got = run_transformers(block, hidden), run_moekit(command, hidden)

    same = (got.experts == expected.experts).all(-1)
    scores = choice_scores(block, hidden)
    got_scores, expected_scores = (scores.gather(1, side.experts).sort().values for side in (got, expected))
    near_tie = ~same & ((got_scores - expected_scores).abs().amax(-1) <= NEAR_TIE)
    errors = (got.output - expected.output).norm(dim=-1) / expected.output.norm(dim=-1).clamp(min=1e-30)
    errors[near_tie] = 0
    passed = bool((same | near_tie).all() and (errors <= TOLERANCES[dtype]).all())
    routing = f"{int(same.sum())}/{len(same)}"
    row = f"{routing:>12}  {int(near_tie.sum()):9}  {errors.median():12.2e}  {errors.max():11.2e}"
    return f"{row}  {int(errors.argmax()):8}  {'ok' if passed else 'FAILED'}", passed


def main() -> int:
    options, moekit_flags = parse_arguments()
    if not options.moekit.is_file():
        sys.exit(f"{options.moekit} does not exist: build it, or pass --moekit")
    transformers.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    folder = checkpoint_folder(options.model)
    model = transformers.AutoModel.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    blocks = moe_blocks(model.eval())
    numbers = sorted(blocks)
    if not numbers:
        sys.exit(f"{options.model} has no MoE layers")
    layers = options.layers or sorted({numbers[0], numbers[len(numbers) // 2], numbers[-1]})
    if others := [layer for layer in layers if layer not in blocks]:
        sys.exit(f"layer {others[0]} is not among the MoE layers, {numbers}")

    token_ids = transformers.AutoTokenizer.from_pretrained(folder)(
        options.text, return_tensors="pt"
    ).input_ids
    inputs = capture_inputs(model, {layer: blocks[layer] for layer in layers}, token_ids)
    print(f"{options.model}: {token_ids.numel()} tokens, {options.dtype}, backend {options.backend}")
    print("layer  same experts  near-ties  median error  worst error  at token")
    command = [str(options.moekit.resolve()), "run", "--model", str(folder), *moekit_flags]
    command += ["--backend", options.backend, "--dtype", options.dtype]
    failures = 0
    for layer, hidden in inputs.items():
        row, passed = compare_layer(blocks[layer], hidden, [*command, "--layer", str(layer)], options.dtype)
        print(f"{layer:5}  {row}", flush=True)
        failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
