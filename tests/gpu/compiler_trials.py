"""Tries the compiled kernels on the simulator: `python -m tests.gpu.compiler_trials TRIAL ARGUMENTS_AS_JSON`.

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

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1].startswith("interpret")))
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
    whole_model,
)
from ftlaunch.compute.fused_feed_forward import fuse_feed_forward, use_triton_gates
from ftlaunch.compute.fused_lora import fuse_lora
from ftlaunch.compute.scoring import Scorer
from ftlaunch.compute.shared_inputs import share_inputs
from ftlaunch.config.compose import load_config
from ftlaunch.model.internals import transformers_model
from ftlaunch.model.loading import add_adapter, load_weights
from tests.compute.helpers import adapted, assert_same, fast_loss, gradients, plain_loss, speed_up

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
    return {
        each.eager.__name__: partial(each, *calls[each]) for each in calls if each.eager.__name__ in names or not names
    }


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {name.lower(): int(size) for name, size in re.findall(r"(REG|STACK):(\d+)", usage)}
    return found | {"shared": kernel.metadata.shared, "target": kernel.metadata.target.arch}


def only_compile():
    """Has Inductor generate its kernels, and lists their launches in place of making them."""
    launched = []
    CachingAutotuner.precompile = lambda self, *_, **__: None
    CachingAutotuner.run = lambda self, *_, **__: launched.append(self)
    compiling._gives = lambda call, _wanted: call() is not None
    return launched


def compiled_for(tuner, target):
    """Compiles one of Inductor's kernels in each configuration that it might be launched in."""
    tuner.device_props = tuner.device_props._replace(cc=target, major=target // 10)
    return [resources(tuner._precompile_config(config).kernel) for config in tuner.configs]


def compile_trial(names, dtype, targets):
    """For each function, the resources of each kernel that one call launches."""
    launched, found = only_compile(), {}
    for name, call in each_call(names, getattr(torch, dtype), REAL).items():
        launched.clear()
        compiling.compile_kernels(call)
        found[name] = [[each for target in targets for each in compiled_for(tuner, target)] for tuner in launched]
    return found


def compile_gates_trial(ranks):
    found, run = {}, triton.JITFunction.run
    for rank in ranks:
        kernels = []
        triton.JITFunction.run = lambda self, *given, kernels=kernels, **options: kernels.append(
            run(self, *given, **options | {"warmup": True})
        )
        width = REAL["width"]
        sizes = (20, width), (20, width), (20, 2 * rank), (width, rank), (width, rank), (rank, width)
        gate = gate_kernels.Gate(*(torch.empty(size, dtype=torch.bfloat16, device="cuda") for size in sizes), 2, "silu")
        gate.backward(*gate.forward())
        found[f"rank {rank}"] = [[resources(each)] for each in kernels]
    return found


def interpret_trial(names):
    """For each function, whether ftlaunch's own proof passes on Inductor's kernels. The interpreter lacks bf16."""
    for name in ("exp", "log", "rsqrt", "sqrt", "erf", "fma"):
        setattr(libdevice, name, lambda *given, name=name: getattr(tl, name)(*given))
    return {name: compiling.compile_kernels(call) for name, call in each_call(names, torch.float32, SMALL).items()}


def interpret_gates_trial(folders, ranks):
    """Holds whole models with Triton's gates against their own pass, whole and in tiles. Returns the verdicts."""
    gate_kernels.PROGRAMS = 2  # Each then loops, and there are partial sums too.
    verdicts = []
    for folder, rank in zip(folders, ranks, strict=True):
        model, shape = adapted(folder, settings=[f"lora.r={rank}"])
        expected = plain_loss(model)
        expected_gradients = gradients(model, expected)
        scorer = speed_up(model, shape)
        verdicts += use_triton_gates(scorer)
        for scorer.tile_tokens in (0, 7):
            assert_same(model, fast_loss(model), expected, expected_gradients)
    return verdicts


def guards_trial(folder, settings):
    """Compiles as a worker does, and returns the functions whose later calls on other rows ran uncompiled."""
    launched, missed, called = only_compile(), set(), set()
    config = load_config(settings)
    model = load_weights(folder, config, torch.bfloat16, device_map={"": 0})
    model = add_adapter(model, config, []) if config.lora.enabled else model
    scorer = Scorer(transformers_model(model))
    for install in (whole_model.use_fused_head, fuse_lora, fuse_feed_forward, share_inputs, fused_experts.fuse_experts):
        install(scorer)
    fused_norms.fuse_norms(scorer), fused_residuals.fuse_residuals(scorer), fused_rotary.fuse_rotary(scorer)
    assert (
        whole_model.use_varlen(scorer) == whole_model.use_packing(scorer) == [True]
        and scorer.try_trimming() is not False
    )

    def call(each, *arguments):
        """The compiled kernels do not run, so the eager form gives the result."""
        before = len(launched)
        each.run(*arguments)
        (called if len(launched) > before else missed).add(each.eager.__name__)
        return each.eager(*arguments)

    assert all(whole_model.use_compiling(scorer))
    compiling.Compilable.__call__ = call
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for lengths, scorer.tile_tokens in (([40, 9, 77], 0), ([200], 64)):
        rows = [list(range(5 + length, 5 + 2 * length)) for length in lengths]
        with torch.autocast("cuda", torch.bfloat16):
            loss = fast_loss(model, rows, [[-100] * 4 + row[4:] for row in rows])
        loss.backward()
    if not config.lora.enabled:
        rounded_adamw.UPDATE_CHUNK = 4096
        rounded_adamw.RoundedAdamW(weights, 1e-3, (0.9, 0.99), 1e-8, seed=0).step()
    return {"missed": sorted(missed), "called": sorted(called)}


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    triton_helpers.set_driver_to_gpu = lambda: None
    torch.manual_seed(0)
    print(json.dumps(globals()[f"{sys.argv[1]}_trial"](**json.loads(sys.argv[2]))))
