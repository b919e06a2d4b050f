"""One training step of ftlaunch, and one of trl with Liger, each traced through the tool's own code."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from random_model import config_of, word_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
from transformers.quantizers import AutoHfQuantizer

from ftlaunch.compute.cuda_attention import use_lean_attention
from ftlaunch.compute.rounded_adamw import RoundedAdamW
from ftlaunch.compute.scoring import host_batch
from ftlaunch.config.compose import load_config
from ftlaunch.hardware.catalog import CARDS, machine_named
from ftlaunch.model.describe import describe_model
from ftlaunch.model.layers import linear_layers
from ftlaunch.model.loading import DTYPES, add_adapter
from ftlaunch.planning.kernels import COMPILED, kernels_of
from ftlaunch.planning.memory import GIB, RUNTIME_BYTES
from ftlaunch.planning.plan import Plan, PlannerInputs, sizes_of
from ftlaunch.planning.planner import make_plan
from ftlaunch.training.memory_savings import use_memory_savings
from ftlaunch.worker.fast_paths import install, plain_scorer
from modelling.costs import ATTENTION, LARGE, Launch
from modelling.tracing import Trace

LONG_RUN_STEPS = 10_000
MICRO_BATCHES = (1, 2, 4, 8)


@dataclass(frozen=True)
class Job:
    """A run on examples of one length, all of whose tokens are learned."""

    shape: str
    card: str
    tokens: int
    batch: int
    settings: tuple[str, ...] = ()

    @cached_property
    def inputs(self) -> PlannerInputs:
        words = [
            f"data.max_length={self.tokens}",
            f"train.batch_size={self.batch}",
            f"train.max_steps={LONG_RUN_STEPS}",
        ]
        config = load_config([*words, *self.settings])
        with tempfile.TemporaryDirectory() as folder:
            config_of(self.shape).save_pretrained(folder)
            shape = describe_model(config, folder)
        machine = machine_named(self.card)
        assert machine
        return PlannerInputs(config=config, machine=machine, shape=shape, sizes=sizes_of(config, shape, None))

    def rows(self) -> list[list[int]]:
        rows: list[list[int]] = np.random.RandomState(0).randint(5, 128, (self.batch, self.tokens)).tolist()
        return rows


@dataclass(frozen=True)
class Step:
    job: Job
    how: str
    launches: list[Launch]
    peak_gib: float
    """Of tensors."""

    def seconds_by(self, field: str) -> Counter[str]:
        seconds: Any = Counter()
        for launch in self.launches:
            seconds[getattr(launch, field)] += launch.seconds(CARDS[self.job.card])
        return Counter(seconds)

    @property
    def tokens_per_second(self) -> float:
        return self.job.batch * self.job.tokens / self.seconds_by("kind").total()

    @property
    def useful_share(self) -> float:
        """Of the time, in the large products and attention."""
        seconds = self.seconds_by("kind")
        return (seconds[LARGE] + seconds[ATTENTION]) / seconds.total()


def in_own_process(trace: Callable[..., Step], *arguments: Any) -> Step:
    """Both tools patch transformers' modules, so no trace may find what another has left."""
    with ProcessPoolExecutor(1, get_context("fork"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(trace, *arguments).result()


def _random_model(job: Job, plan: Plan, is_trained: bool) -> Any:
    with torch.device("cuda"):
        dtype = DTYPES[plan.weights if is_trained else plan.precision]
        model: Any = AutoModelForCausalLM.from_config(config_of(job.shape), dtype=dtype)
    if plan.quantization == "4bit":
        from bitsandbytes.nn import Linear4bit, Params4bit

        for name, layer in list(linear_layers(model)):
            packed: Any = Linear4bit(
                layer.in_features, layer.out_features, False, dtype, quant_type="nf4", device="meta"
            )
            packed.weight = Params4bit(layer.weight.data, quant_type="nf4", module=packed)._quantize("cuda")
            model.set_submodule(name, packed)
        model.is_quantized = model.is_loaded_in_4bit = True
        model.hf_quantizer = AutoHfQuantizer.from_config(BitsAndBytesConfig(load_in_4bit=True))
        model.quantization_method = model.hf_quantizer.quantization_config.quant_method
    return model


def our_trainer(job: Job, plan: Plan, context_group: Any = None) -> Callable[[int], None]:
    """Builds the model with the plan's kernels, and returns a function that makes a step on so many examples."""
    config = job.inputs.config
    use_lean_attention()
    model = _random_model(job, plan, is_trained=not config.lora.enabled)
    model = add_adapter(model.requires_grad_(False), config, []) if config.lora.enabled else model
    scorer = plain_scorer(model, plan, torch.device("cuda", torch.cuda.current_device()))
    for kernel in kernels_of(job.inputs, plan):
        if kernel is not COMPILED and set(install(kernel, scorer)) != {True}:
            raise RuntimeError(f"the model does not use {kernel.name}")
    scorer.context_group = context_group
    use_memory_savings(scorer, plan)
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    adamw: Any = partial(RoundedAdamW, seed=0) if plan.weights == "bf16" else partial(torch.optim.AdamW, fused=True)
    optimizer = adamw(weights, lr=config.train.lr, betas=(0.9, 0.999), eps=1e-8)
    rows = job.rows()
    size = _examples_in_a_pass(job, plan)

    def step(examples: int) -> None:
        for start in range(0, examples, size):
            some = rows[start % len(rows) :][:size]
            with torch.autocast("cuda", DTYPES[plan.precision]):
                loss = -model(**host_batch(some, some), fused_lm_head=True).log_probs.sum()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        model.zero_grad()

    return step


def _examples_in_a_pass(job: Job, plan: Plan) -> int:
    return max(1, min(plan.micro_batch_size, plan.token_budget // job.tokens))


def our_step(job: Job) -> Step:
    """Traces a step as the planner lays it out."""
    plan = make_plan(job.inputs)[0]
    size = _examples_in_a_pass(job, plan)
    trace = Trace(job.tokens)
    with trace.running():
        step = our_trainer(job, plan)
        with trace.compiled() if plan.compile else nullcontext():
            step(size)  # The first update makes the optimizer's state.
            trace.start_over()
            step(job.batch)
    savings = {"checkpoints": plan.gradient_checkpointing, "tiles": plan.tiled_feed_forward}
    savings |= {"selective": plan.keeps_attention, "in host memory": plan.activation_offload}
    how = ", ".join([f"{size} in a pass", *filter(savings.get, savings)])
    return Step(job, how, trace.launches, trace.peak_bytes / GIB)


def best_trl_step(job: Job) -> Step:
    """Traces trl with each micro-batch that fits, under gradient checkpointing only if it must. Returns the fastest."""
    room = job.inputs.machine.gpus[0].free_gib - RUNTIME_BYTES["cuda"] / GIB
    # Liger's experts compute gradients for frozen weights too, so a mixture is also tried without them.
    choices = (False, True) if job.inputs.shape.expert_parameters else (True,)
    for checkpointing in (False, True):
        steps = []
        for swiglu in choices:
            for size in (size for size in MICRO_BATCHES if job.batch % size == 0):
                step = in_own_process(_trl_step, job, size, checkpointing, swiglu)
                if step.peak_gib > room:
                    break
                steps.append(step)
        if steps:
            return max(steps, key=lambda each: each.tokens_per_second)
    raise RuntimeError("trl does not fit")


def _trl_step(job: Job, micro_batch: int, checkpointing: bool, swiglu: bool) -> Step:
    """The weights are in the types that our plan has for them, and the rest is as in `peers/jobs.py`."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    inputs = job.inputs
    lora = inputs.config.lora
    plan = make_plan(inputs)[0]
    trace = Trace(job.tokens)
    steps = []

    class Recorder(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            trace.start_over()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            how = (
                f"{micro_batch} in a pass"
                + ", checkpoints" * checkpointing
                + ", without Liger's experts" * (not swiglu)
            )
            steps.append(Step(job, how, list(trace.launches), trace.peak_bytes / GIB))

    rows = Dataset.from_list([{"input_ids": row, "labels": row} for row in job.rows()])
    with tempfile.TemporaryDirectory() as folder, trace.running():
        arguments = SFTConfig(
            output_dir=folder,
            max_steps=2,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=job.batch // micro_batch,
            bf16=plan.precision == "bf16",
            fp16=plan.precision == "fp16",
            activation_checkpointing=checkpointing,
            use_liger_kernel=True,
            liger_kernel_config={"swiglu": swiglu},
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        adapter = LoraConfig(r=lora.r, lora_alpha=int(lora.alpha), target_modules=_targets(job), task_type="CAUSAL_LM")
        SFTTrainer(
            model=_random_model(job, plan, is_trained=not lora.enabled),
            args=arguments,
            train_dataset=rows,
            processing_class=word_tokenizer(2048),
            peft_config=adapter if lora.enabled else None,
            callbacks=[Recorder()],
        ).train()
    return steps[-1]


def _targets(job: Job) -> list[str] | str:
    """In a mixture, peft's `all-linear` would adapt the experts too, and ftlaunch's leaves them out."""
    return ["q_proj", "k_proj", "v_proj", "o_proj"] if job.inputs.shape.expert_parameters else "all-linear"
