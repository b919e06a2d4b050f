"""Tries the compiled kernels without a GPU, on the simulator: `python -m tests.gpu.compiler_trials TRIAL [NAMES]`.

Triton decides between compiling and interpreting when it is imported, so each trial is a process of its own. It prints
one line of JSON.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "interpret"))
os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice

from ftlaunch.compute import (
    compiling,
    fused_experts,
    fused_head,
    fused_norms,
    fused_residuals,
    fused_rotary,
    gate_kernels,
    gated_blocks,
    rounded_adamw,
)

REAL = {"tokens": 131, "hidden": 4096, "width": 14336, "vocabulary": 128256, "heads": 32, "head": 128}
SMALL = {"tokens": 5, "hidden": 24, "width": 40, "vocabulary": 70, "heads": 6, "head": 16}


class Driver:
    """All that Triton asks of a GPU before it launches."""

    def get_current_target(self):
        major, minor = torch.cuda.get_device_capability()
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device=0):
        return 0


def sample_calls(dtype, tokens, hidden, width, vocabulary, heads, head):
    """Arguments for each compilable function."""

    def states(*size, dtype=dtype):
        return torch.randn(size).to("cuda", dtype)

    def whole(bound, *size, dtype=torch.long):
        return torch.randint(bound, size).to("cuda", dtype)

    x, other, gain = states(1, tokens, hidden), states(1, tokens, hidden), states(hidden)
    inverse = states(1, tokens, 1, dtype=torch.float32)
    gate, up, upstream = (states(tokens, width) for _ in range(3))
    both, weights = states(tokens, 2 * width), states(tokens, 1, dtype=torch.float32)
    query, key = (states(1, tokens, count, head).transpose(1, 2) for count in (heads, heads // 2))
    cos, sin = (states(1, 1, tokens, head) for _ in range(2))
    moments = [states(tokens * hidden, dtype=torch.bfloat16).abs() for _ in range(4)]
    factors = torch.tensor([0.1, 0.05, 2, 1e-3, 0.5, 0.9], device="cuda")
    noises = [whole(2**15, tokens * hidden, dtype=torch.int16) for _ in range(3)]
    return {
        fused_head._softmax: (states(tokens, vocabulary), whole(vocabulary, tokens, 1)),
        gated_blocks.gated_backward: (upstream, gate, up, "silu"),
        gated_blocks.gated: (gate, up, "silu"),
        fused_rotary._rotated: (query, key, cos, sin, False),
        fused_norms.normalized: (x, gain, 1e-5),
        fused_norms.normalized_backward: (other, x, gain, inverse),
        fused_residuals._added_and_normalized: (x, other, gain, 1e-5),
        fused_residuals._added_backward: (other, states(1, tokens, hidden), x, gain, inverse),
        fused_experts._summed_rows: (states(3 * tokens, hidden), whole(3 * tokens, tokens, 3)),
        fused_experts._weighted_gate: (both, weights, "silu"),
        fused_experts._weighted_gate_backward: (upstream, both, weights, "silu"),
        rounded_adamw._update: (*moments, factors, *noises),
    }


def each_call(names, dtype, sizes):
    calls = sample_calls(dtype, **sizes)
    assert calls.keys() == set(compiling._ALL), "a compilable function has no sample"
    return {each.eager.__name__: partial(each, *calls[each]) for each in calls if each.eager.__name__ in names or not names}


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {name.lower(): int(size) for name, size in re.findall(r"(REG|STACK):(\d+)", usage)}
    return found | {"shared": kernel.metadata.shared, "target": kernel.metadata.target.arch}


def only_compile():
    """Has Inductor compile its kernels for this GPU, and lists their launches in place of making them."""
    launched = []
    CachingAutotuner.precompile = lambda self, *_, **__: self._precompile_worker()
    CachingAutotuner.run = lambda self, *_, **__: launched.append(self)
    compiling._gives = lambda call, _wanted: call() is not None
    return launched


def gate_of(dtype, tokens, width, rank, kind, device):
    sizes = (tokens, width), (tokens, width), (tokens, 2 * rank), (width, rank), (width, rank), (rank, width)
    return gate_kernels.Gate(*(torch.randn(size).to(device, dtype) for size in sizes), 0.5, kind)


def compile_trial(names):
    """For each function, the resources of each kernel that one call launches."""
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    launched, found = only_compile(), {}
    for name, call in each_call(names, dtype, REAL).items():
        launched.clear()
        compiling.compile_kernels(call)
        found[name] = [[resources(each.kernel) for each in tuner.compile_results] for tuner in launched]
    return found


def compile_gates_trial(ranks):
    found, run = {}, triton.JITFunction.run
    for rank in map(int, ranks):
        kernels = []
        triton.JITFunction.run = lambda self, *given, kernels=kernels, **options: kernels.append(
            run(self, *given, **options | {"warmup": True})
        )
        gate = gate_of(torch.bfloat16, 20, REAL["width"], rank, "silu", "cuda")
        gate.backward(*gate.forward())
        found[f"rank {rank}"] = [[resources(each)] for each in kernels]
    return found


def interpret_trial(names):
    """For each function, whether ftlaunch's own proof passes on Inductor's kernels. The interpreter lacks bf16."""
    for name in ("exp", "log", "rsqrt", "sqrt", "erf", "fma"):
        setattr(libdevice, name, lambda *given, name=name: getattr(tl, name)(*given))
    return {name: compiling.compile_kernels(call) for name, call in each_call(names, torch.float32, SMALL).items()}


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    triton_helpers.set_driver_to_gpu = lambda: None
    torch.manual_seed(0)
    print(json.dumps(globals()[f"{sys.argv[1]}_trial"](sys.argv[2:])))
