"""What a user would write: recipes, rewards and metrics."""

import os
import random
import time
import warnings

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ftlaunch.guards import replays
from ftlaunch.recipes.sft import SftRecipe


class PacedRecipe(SftRecipe):
    """Slow enough for a test to act between two steps."""

    def local_batch(self, step, rows):
        time.sleep(0.15)
        return super().local_batch(step, rows)


class WatchedRecipe(SftRecipe):
    """Records how many weights are sharded."""

    def local_batch(self, step, rows):
        weights = [weight for weight in self.model.parameters() if isinstance(weight, torch.distributed.tensor.DTensor)]
        self.step_result.values["held"] = sum(weight.to_local().numel() for weight in weights)
        self.step_result.values["sharded"] = sum(weight.numel() for weight in weights)
        return super().local_batch(step, rows)


class GreedyRecipe(SftRecipe):
    """Asks the real allocator for a petabyte whenever a pass has more than one example."""

    def loss(self, model, values):
        torch.empty(2**50 if len(values) > 1 and self.state.global_step >= 2 else 1, device=self.args.device)
        return super().loss(model, values)


class OutOfRangeRecipe(SftRecipe):
    def loss(self, model, values):
        model.get_input_embeddings()(torch.tensor([10**6], device=self.args.device))
        return super().loss(model, values)


class RacingRecipe(SftRecipe):
    """From its fifth step on, uses an operator that has no deterministic form on any device."""

    def loss(self, model, values):
        if self.state.global_step >= 4:
            zero = torch.zeros(1, device=self.args.device)
            zero.put_(zero.long(), zero + 1)
        return super().loss(model, values)


class SpillingRecipe(SftRecipe):
    """Asks for more than the GPU has free, but less than it has in all, whenever a pass has more than one example."""

    def loss(self, model, values):
        free, total = torch.cuda.mem_get_info()
        torch.empty((free + total) // 2 if len(values) > 1 else 1, dtype=torch.uint8, device="cuda")
        return super().loss(model, values)


class GrowingRecipe(SftRecipe):
    """Each example needs 64 MiB in the first steps, and twice that later."""

    def loss(self, model, values):
        each = 2**26 if self.state.global_step < 4 else 2**27
        torch.empty(each * len(values), dtype=torch.uint8, device="cuda")
        return super().loss(model, values)


class StatefulRecipe(SftRecipe):
    """Against the rules, each pass differs from the last, and it writes to the frozen weights."""

    passes = 0

    def loss(self, model, values):
        self.passes += 1
        for weight in self.model.parameters():
            if not weight.requires_grad:
                weight.data *= 1.0001
        return super().loss(model, values) * (100 * self.passes if self.state.global_step == 6 else 1)


class OddStepRecipe(SftRecipe):
    """The rows of its seventh step are a hundred times as hard, with noise from each kind of generator."""

    def loss(self, model, values):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return super().loss(model, values) * (100 + noise if self.state.global_step == 6 else 1)


class AlwaysReplayedRecipe(SftRecipe):
    """Records how many passes came before each step."""

    passes = 0

    def local_batch(self, step, rows):
        replays.REPLAY_EVERY = 1
        self.step_result.values["passes"] = self.passes
        return super().local_batch(step, rows)

    def loss(self, model, values):
        self.passes += model.training
        return super().loss(model, values)


class HarderRowsRecipe(SftRecipe):
    """As if the rows got harder from the sixth step on."""

    def loss(self, model, values):
        return super().loss(model, values) + 1000 * (model.training and self.state.global_step >= 5)


class DetachedRecipe(SftRecipe):
    def loss(self, model, values):
        loss = super().loss(model, values)
        return loss.detach() + 0 * loss


class AttentionCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.queries = set(), []

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        name = operator.__name__
        self.kernels |= {kernel for kernel in ("cudnn", "flash", "efficient") if f"{kernel}_attention" in name}
        self.kernels |= {"plain"} if "safe_softmax" in name else set()
        self.kernels |= {"flash"} if "varlen_attn" in name else set()
        if "_attention" in name or "varlen_attn" in name:
            query = arguments[0]
            self.queries.append(len(query) if query.ndim == 3 else len(query) * query.shape[2])
        return operator(*arguments, **(options or {}))


class GpuWatchingRecipe(SftRecipe):
    """Records how the GPUs are used."""

    def loss(self, model, values):
        with AttentionCounter() as counter:
            loss = super().loss(model, values)
        states = [state["state1"] for state in self.optimizer.state.values() if "state1" in state]
        self.step_result.values |= {
            **{f"attention/{kernel}": 1 for kernel in counter.kernels},
            "devices": len({weight.device for weight in self.model.parameters()}),
            "gpu": torch.cuda.get_device_properties(self.args.device).pci_bus_id,
            "expandable": any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()),
            "paged": any(getattr(state, "is_paged", False) for state in states),
            "pinned_bytes": torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0),
        }
        return loss


class WaitCountingRecipe(SftRecipe):
    """Records how often the host has waited for the GPU since the step before began, and how many tokens attend."""

    waits = None

    def local_batch(self, step, rows):
        if self.waits is None:
            self.waits = []
            torch.cuda.set_sync_debug_mode("warn")
            warnings.simplefilter("always")
            warnings.showwarning = lambda message, *_: self.waits.append("synchronizing" in str(message))
        self.step_result.values["waits"] = sum(self.waits)
        self.waits.clear()
        return super().local_batch(step, rows)

    def loss(self, model, values):
        with AttentionCounter() as counter:
            loss = super().loss(model, values)
        self.step_result.values["queries"] = self.step_result.values.get("queries", 0) + max(counter.queries)
        return loss


def judged_on_a_gpu(completions, **_):
    judge = torch.ones(2**28, dtype=torch.uint8, device="cuda")
    return [float(judge[0]) * len(text) / 100 for text in completions]


def letters(completions, prompt, **_):
    assert all(text.startswith("What is") for text in prompt)
    return [sum(map(str.isalpha, text)) / (len(text) + 1) for text in completions]


def from_messages(completions, **_):
    return [len(completion[0]["content"]) / 100 for completion in completions]


def dice(completions, **_):
    return [random.random() + np.random.rand() for _ in completions]


def judge_that_may_be_down(completions, trainer_state, **_):
    is_down = os.getenv("JUDGE") == "down" and trainer_state.global_step >= 2
    return [None if is_down else len(text) / 10 for text in completions]


def spins_at_the_end(completions, trainer_state, **_):
    while trainer_state.global_step == 2:
        sum(range(100_000))
        time.sleep(0.005)  # Busy enough to pass for work, without taking a whole core from the other tests.
    return [len(text) / 10 for text in completions]


def raises(completions, **_):
    raise KeyError("answer")


def hangs(completions, **_):
    time.sleep(1000)


def too_few(completions, **_):
    return [1.0]


def not_a_number(completions, **_):
    return [float("nan")] * len(completions)


def answer_length(predictions, references):
    return [len(prediction) for prediction in predictions]


class CrowdingRecipe(SftRecipe):
    """Takes all but 300 MiB of the GPU, which no estimate knows of."""

    def create_trainer(self, parts, arguments):
        self.ballast = torch.empty(torch.cuda.mem_get_info()[0] - 300 * 2**20, dtype=torch.uint8, device="cuda")
        return super().create_trainer(parts, arguments)


class LateSpikeRecipe(SftRecipe):
    """Its last update costs the model most of what it has learned, and no step's loss shows that."""

    def local_batch(self, step, rows):
        if step == self.context.record.total_steps:
            head = self.model.get_output_embeddings().weight
            self.optimizer.optimizer.register_step_post_hook(lambda *_: head.data.mul_(0.3))
        return super().local_batch(step, rows)
