#!/usr/bin/env python3
"""Times a whole model's greedy generation on the CPU, with moekit's experts and with transformers' own.

The model is OLMoE-1B-7B in bf16 with random weights, which takes 14 GB. The implementations take turns on the
same weights. Needs the moekit package and transformers.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import moekit


class Clock:
    """A streamer that notes when the prompt arrives, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def make_model(layers: int) -> Any:
    config = transformers.OlmoeConfig(intermediate_size=1024, num_hidden_layers=layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").model.rotary_emb.__init__(config)
    # Drawing seven billion numbers would take minutes, and the time does not depend on the experts' values.
    pool = torch.randn(1 << 23, dtype=torch.bfloat16) * 0.02
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.fill_(1)
        elif "embed" in name:
            weight.data.normal_()  # So that tokens differ enough to spread over the experts.
        else:
            for piece in weight.data.view(-1).split(len(pool) // 2):
                piece.copy_(pool[int(torch.randint(len(pool) // 2, ())) :][: len(piece)])
    return model.eval()


def generate(model: Any, prompt: torch.Tensor, count: int) -> dict[str, float]:
    clock = Clock()
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, min_new_tokens=count, max_new_tokens=count, streamer=clock)
    start, first, last = clock.times[0], clock.times[1], clock.times[-1]
    return {"prompt": first - start, "token": (last - first) / (count - 1), "whole": last - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, help="fewer, for a machine with less memory")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="also write every round's times as JSON")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = make_model(options.layers)
    default = model.config._experts_implementation
    prompt = torch.randint(2, model.config.vocab_size, (1, options.prompt))
    with moekit.record_routing(model) as trace:
        generate(model, prompt, 2)
    touched = statistics.mean(len(ids.unique()) for ids in trace.topk_indices)

    seconds: dict[str, list[dict[str, float]]] = {name: [] for name in (default, "eager", "moekit")}
    for _ in range(options.rounds):
        for name, rounds in seconds.items():
            model.set_experts_implementation(name)
            rounds.append(generate(model, prompt, options.new_tokens))

    setting = {
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "threads": torch.get_num_threads(),
        "default": default,
        "experts_touched_by_prompt": touched,
        **{name: getattr(options, name) for name in ("layers", "prompt", "new_tokens")},
    }
    print(setting)
    print(f"| Seconds | {' | '.join(seconds)} | Speed-up over {default} | In single rounds |")
    for part in ("prompt", "token", "whole"):
        times = {name: [one[part] for one in rounds] for name, rounds in seconds.items()}
        medians = {name: statistics.median(values) for name, values in times.items()}
        ratios = [theirs / ours for theirs, ours in zip(times[default], times["moekit"], strict=True)]
        cells = " | ".join(f"{median:.3g}" for median in medians.values())
        speedup = medians[default] / medians["moekit"]
        print(f"| {part} | {cells} | {speedup:.2f} | {min(ratios):.2f} to {max(ratios):.2f} |")
    if options.output:
        options.output.write_text(json.dumps({**setting, "seconds": seconds}, indent=1) + "\n")


if __name__ == "__main__":
    main()
