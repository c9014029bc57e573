"""Runs the operators on the CUDA backend under the simulator, and compares them with the CPU's.

PyTorch cannot use the simulator, so each call's tensors are copied to its memory and back.
"""

import ctypes

import torch
from layers import HIDDEN, LAYERS, assert_all_close, gradients, make_layer, objective
from torch.utils.dlpack import to_dlpack

import moekit
from moekit import _lending, _native

runtime = ctypes.CDLL(None)
TO_DEVICE, TO_HOST = 1, 2


def cuda(name, *numbers):
    assert getattr(runtime, name)(*map(ctypes.c_size_t, numbers)) == 0, name


def handle(name, *numbers):
    made = ctypes.c_size_t()
    cuda(name, ctypes.addressof(made), *numbers)
    return made.value


def device_bytes(size):
    return torch.frombuffer(
        (ctypes.c_char * size).from_address(handle("cudaMalloc", size)), dtype=torch.uint8
    )


class Simulated:
    def __init__(self, kernels):
        self.stream = handle("cudaStreamCreate")
        self.context = _native.Device.cuda(
            0, self.stream, _native.Kernels[kernels], lambda n: to_dlpack(device_bytes(n))
        )
        self.calls = 0

    def __getattr__(self, name):
        return lambda *arguments: self.call(name, arguments)

    def call(self, name, arguments):
        copies = []

        def lend(value):
            if isinstance(value, list | tuple):
                return [lend(item) for item in value]
            if not torch.is_tensor(value):
                return value
            host = value.contiguous()
            if host.numel() == 0:
                return to_dlpack(host)
            copy = device_bytes(host.nbytes).view(host.dtype).view(host.shape)
            cuda("cudaMemcpy", copy.data_ptr(), host.data_ptr(), host.nbytes, TO_DEVICE)
            copies.append((host, copy))
            return to_dlpack(copy)

        getattr(self.context, name)(*lend(arguments))
        cuda("cudaStreamSynchronize", self.stream)
        for host, copy in copies:
            cuda("cudaMemcpy", host.data_ptr(), copy.data_ptr(), host.nbytes, TO_HOST)
        self.calls += 1


def everything(layer, x, mask):
    torch.manual_seed(1)
    out = layer(x, mask)
    with torch.no_grad():
        inferred = layer(x, mask).output
    plan = moekit.plan(moekit.limit(out.topk_indices, layer.experts, layer.gate), layer.experts)
    staged = moekit.combine(
        moekit.experts(moekit.permute(x, plan), plan, layer.expert_weights, layer.expert),
        plan,
        out.topk_weights,
    )
    found = gradients(objective(out, x.detach()) + staged.sum(), layer, x)
    return {**out._asdict(), "inferred": inferred, "staged": staged, **found}


def main():
    on_host = _lending._context, _lending.lend
    for kernels, dtype, tolerance in (("cublas", torch.float32, 2e-5), ("fused", torch.float16, 3e-3)):
        simulated = Simulated(kernels)
        for name in LAYERS:
            for count in (0, 5, 45):
                layer = make_layer(name, dtype=dtype)
                x, mask = (
                    torch.randn(count, HIDDEN, dtype=dtype, requires_grad=True),
                    torch.arange(count) != 2,
                )
                _lending._context, _lending.lend = on_host
                expected = everything(layer, x, mask)
                _lending._context, _lending.lend = lambda _, to=simulated: to, lambda value, _: value
                assert_all_close(everything(layer, x, mask), expected, tolerance)
        assert simulated.calls > 100


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
