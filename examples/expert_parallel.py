"""One layer with its experts split over the ranks: what it sends, beside what `moekit cost` predicts.

    torchrun --nproc-per-node 2 examples/expert_parallel.py

It takes a GPU for each rank if there are any, and the CPU otherwise.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from typing import Any

import torch
import torch.distributed as dist

import moekit

ROUNDS = 9


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--intermediate", type=int, default=512)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--top-k", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024, help="of each rank")
    parser.add_argument("--gpu", default="h100", help="whose links the prediction assumes")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def measure(layer: moekit.MoE, x: torch.Tensor) -> dict[str, float]:
    """Medians over the rounds, and then means over the ranks."""
    samples = []
    for _ in range(ROUNDS):
        dist.barrier()
        began = time.perf_counter()
        with torch.no_grad(), layer.measure_traffic() as traffic:
            layer(x).output.sum().item()  # which waits for a GPU
        seconds = time.perf_counter() - began
        samples.append([traffic.token_bytes, traffic.other_bytes, 1e6 * traffic.seconds, 1e6 * seconds])
    medians = [statistics.median(column) for column in zip(*samples, strict=True)]
    totals = torch.tensor(medians, dtype=torch.float64, device=x.device)
    dist.all_reduce(totals)
    names = "token_bytes", "other_bytes", "communication_us", "forward_us"
    return dict(zip(names, (totals / dist.get_world_size()).tolist(), strict=True))


def predict(options: argparse.Namespace, ranks: int) -> dict[str, Any]:
    flags = {name: getattr(options, name) for name in ("hidden", "intermediate", "experts", "gpu")}
    flags |= {"top-k": options.top_k, "tokens": options.tokens * ranks, "gpus": ranks, "dtype": "bf16"}
    command = ["moekit", "cost", "--json", *[f"--{name}={value}" for name, value in flags.items()]]
    (row,) = json.loads(subprocess.check_output(command))["rows"]
    return {"predicted_bytes": row.get("exchange_bytes", 0), "predicted_us": row.get("exchange_us", 0)}


def main() -> None:
    options = parse()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)
    sizes = options.hidden, options.intermediate, options.experts, options.top_k
    layer = moekit.MoE(*sizes, process_group=dist.group.WORLD, device=device, dtype=torch.bfloat16)
    report = measure(layer, torch.randn(options.tokens, options.hidden, device=device, dtype=torch.bfloat16))
    backend = dist.get_backend()
    dist.destroy_process_group()
    if rank != 0:
        return

    report |= predict(options, ranks)
    if options.json:
        print(json.dumps(report))
        return
    print(f"{ranks} ranks on {device.type} with {backend}, {options.tokens} tokens each; one forward pass:")
    print(f"{'':22}{'measured':>12}{f'modelled for {options.gpu}':>22}")
    print(f"{'tokens sent, bytes':22}{report['token_bytes']:12,.0f}{report['predicted_bytes']:22,.0f}")
    print(f"{'all else sent, bytes':22}{report['other_bytes']:12,.0f}")
    print(f"{'communication, us':22}{report['communication_us']:12,.0f}{report['predicted_us']:22,.0f}")
    print(f"{'the whole pass, us':22}{report['forward_us']:12,.0f}")


if __name__ == "__main__":
    main()
