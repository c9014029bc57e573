"""Calls the library on PyTorch's tensors, device, stream and allocator."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from . import _native
from ._settings import member


class _Contexts(threading.local):
    """A context serves one thread at a time."""

    def __init__(self) -> None:
        self.by_place: dict[tuple[object, ...], Any] = {}


_contexts = _Contexts()
_kernels = _native.Kernels["auto"]


def set_kernels(name: str) -> None:
    """How GPUs multiply by the experts from now on: "auto", "cublas", "fused" or another `--kernels`."""
    global _kernels
    _kernels = member(_native.Kernels, "kernels", name)


def _context(device: torch.device) -> Any:
    if device.type == "cuda":
        place: tuple[object, ...] = (device.index, torch.cuda.current_stream(device).cuda_stream, _kernels)
    elif device.type == "cpu":
        place = (torch.get_num_threads(),)
    else:
        raise ValueError(f"moekit runs on cpu and cuda, not on {device.type}")
    if place not in _contexts.by_place:

        def allocate(size: int) -> object:
            return to_dlpack(torch.empty(size, dtype=torch.uint8, device=device))

        # Making a context changes the current device, and this changes it back.
        with torch.cuda.device_of(torch.empty(0, device=device)):
            _contexts.by_place[place] = getattr(_native.Device, device.type)(*place, allocate)
    return _contexts.by_place[place]


def lend(value: object, device: torch.device) -> object:
    """A tensor is copied only if it is not contiguous."""
    if isinstance(value, Tensor):
        if value.device != device:
            raise ValueError(f"moekit got tensors on both {device} and {value.device}")
        return to_dlpack(value.contiguous())
    if isinstance(value, list | tuple):
        return [lend(item, device) for item in value]
    return value


def call(name: str, out: Tensor, *arguments: object) -> None:
    """Runs a method of the context for `out`'s device. Outputs must be contiguous."""
    device = out.device
    getattr(_context(device), name)(*[lend(value, device) for value in (out, *arguments)])
