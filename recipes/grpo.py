"""Group relative policy optimization, with trl's advantages and losses.

Each step samples `num_generations` completions for each of its prompts, scores them, and learns from the differences
within each group. The held-out "loss" is the negative mean reward of the likeliest answers.
"""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import trl
from datasets import Dataset

from ftlaunch.compute.sampling import Sampling, sample
from ftlaunch.config.schema import Config
from ftlaunch.data.batches import seed_of
from ftlaunch.data.store import Examples
from ftlaunch.findings import Finding, error
from ftlaunch.inference.answers import to_text
from ftlaunch.model import internals
from ftlaunch.planning.memory import generation_batch
from ftlaunch.rewards.calls import Reward, load_rewards, try_rewards, weighted_totals
from ftlaunch.training.recipe import EVAL_BATCH, Item, Parts, Recipe

LOSSES_OVER_ALL_TOKENS = ("dapo", "cispo", "vespo")
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
WARN_AFTER_STEPS = 3
LOG_COMPLETIONS_EVERY = 10
WARNINGS = {
    "frac_reward_zero_std": (
        "no_reward_spread",
        "within each group, every completion gets the same reward, so nothing is learned",
        "add a reward that the model can already partly earn, or start from an SFT run's model/",
    ),
    "completions/clipped_ratio": (
        "completions_cut_off",
        "every completion is cut off before it ends",
        "raise grpo.max_completion_length",
    ),
}

internals.import_bitsandbytes()  # Before trl's trainer does.


class GrpoRecipe(internals.GrpoHooks, Recipe, trl.GRPOTrainer):  # type: ignore[misc]
    arguments_type = trl.GRPOConfig
    rewards: list[Reward]

    @classmethod
    def check(cls, config: Config, data: Path) -> list[Finding]:
        findings, options = try_rewards(config, Examples(data, "train")), config.trainer_args
        is_filtered = options.get("top_p", 1) < 1 or options.get("top_k") or options.get("min_p")
        if options.get("use_vllm") and is_filtered and options.get("vllm_importance_sampling_correction", True):
            message = "with top_p, top_k or min_p, the importance ratios against vLLM would be biased"
            findings.append(error("config", message, "add trainer_args.vllm_importance_sampling_correction=false"))
        return findings

    @classmethod
    def build(cls, parts: Parts, arguments: dict[str, Any]) -> Self:
        context, grpo = parts.context, parts.context.config.grpo
        rewards = load_rewards(context.config)
        beta = arguments.get("beta", 0.0)
        own = {
            "num_generations": grpo.num_generations,
            "max_completion_length": grpo.max_completion_length,
            "reward_weights": grpo.reward_weights or None,
            "per_device_train_batch_size": context.config.batch_size // context.world,
            "beta": 0.0,  # set below: trl would load a reference model of its own
        }
        args = trl.GRPOConfig(**{"router_aux_loss_coef": 0.0, "disable_dropout": False, **arguments, **own})
        recipe = cls(
            model=parts.model,
            reward_funcs=[
                reward.for_trl(lambda ids: to_text(context.tokenizer, context.record, ids)) for reward in rewards
            ],
            args=args,
            processing_class=context.tokenizer,
            train_dataset=Dataset.from_dict({"prompt": ["a"]}),  # never read
        )
        recipe.rewards, recipe.beta, args.beta = rewards, beta, beta
        recipe.eos_token_ids = context.record.vocabulary.end_ids
        recipe.streaks = dict.fromkeys(WARNINGS, 0)
        reference = parts.load_reference() if beta and not context.config.lora.enabled else None
        internals.use_reference(recipe, reference and reference.model)
        for scorer in filter(None, (parts.scorer, reference)):
            scorer.temperature = args.temperature
        return recipe

    def share_of_step(self, step: int, rows: list[int]) -> list[Item]:
        if (step - 1) % self.args.num_iterations == 0:
            self._roll_out(step, rows)
        self.step_result.values |= self._figures
        lengths = (self._batch["prompt_mask"].sum(1) + self._batch["completion_mask"].sum(1)).tolist()
        return [Item(place, tokens, weight=1) for place, tokens in enumerate(lengths)]

    def loss(self, model: Any, values: list[int]) -> torch.Tensor:
        part = {name: value[values] if value.ndim else value for name, value in self._batch.items()}
        if not (self.beta or self.use_vllm):
            # Without an advantage a completion adds nothing to the loss or its gradient, so it is not computed.
            part["completion_mask"] = part["completion_mask"] * (part["advantages"] != 0)[:, None]
        loss = internals.trl_loss(self, model, part)
        if self.beta:
            self.sums["kl"] += internals.take_trl_metrics(self)["kl"] * len(values)
        # trl has already divided these by all tokens of the batch; the others are means over the part.
        return loss * (len(self._batch["advantages"]) if self.loss_type in LOSSES_OVER_ALL_TOKENS else len(values))

    def _roll_out(self, step: int, rows: list[int]) -> None:
        context, share = self.context, self.args.per_device_train_batch_size
        places = range(context.rank * share, (context.rank + 1) * share)
        chosen = [context.train_rows.row(rows[place // self.num_generations]) for place in places]
        self._seeds = [seed_of(context.config.train.seed, step, place, 0) for place in places]
        # trl's own passes without gradients, for the reference and the old policy, go by this size.
        self.args.per_device_train_batch_size = context.plan.micro_batch_size
        try:
            batch = self.generate_and_score(
                [{"prompt": "", "row": row} for row in chosen], [r.prompt_ids for r in chosen]
            )
        finally:
            self.args.per_device_train_batch_size = share
        self._batch = batch
        metrics = internals.take_trl_metrics(self)
        self._figures = {
            "reward": metrics["reward"],
            "reward_std": metrics["reward_std"],
            "completion_tokens": metrics["completions/mean_length"],
            **{f"rewards/{reward.name}": metrics[f"rewards/{reward.name}/mean"] for reward in self.rewards},
        }
        for metric, (code, message, fix) in WARNINGS.items():
            self.streaks[metric] = self.streaks[metric] + 1 if metrics[metric] == 1 else 0
            if self.streaks[metric] == min(WARN_AFTER_STEPS, context.record.total_steps):
                context.event("warning", code=code, message=message, fix=fix, step=step)
        if context.rank == 0 and (step == 1 or step % LOG_COMPLETIONS_EVERY == 0):
            self._log_completions(step, chosen[0].prompt_ids)

    def _log_completions(self, step: int, prompt_ids: list[int]) -> None:
        """The first group of the step."""
        context, batch = self.context, self._batch
        group = list(zip(batch["completion_ids"], batch["completion_mask"], batch["advantages"].tolist(), strict=True))
        completions = [
            {"text": context.tokenizer.decode(ids[mask.bool()]), "advantage": round(advantage, 3)}
            for ids, mask, advantage in group[: self.num_generations]
        ]
        line = {"step": step, "prompt": context.tokenizer.decode(prompt_ids), "completions": completions}
        with (context.run.logs / "completions.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def complete(self, prompts: list[list[int]], greedy: bool = False) -> list[list[int]]:
        context = self.context
        sampling = Sampling(max_new_tokens=self.max_completion_length)
        if not greedy:
            sampling = replace(sampling, **{name: getattr(self.args, name) for name in SAMPLING_FIELDS})
        seeds = [0] * len(prompts) if greedy else self._seeds
        size = generation_batch(len(prompts) * context.world, context.plan)
        others_busy = (lambda busy: any(context.gather(busy))) if context.plan.strategy == "fsdp" else None
        context.heartbeat.micro_batch_size = 0
        was_training, completions = self.model.training, []
        self.model.eval()  # Gradient checkpointing would switch the cache off.
        try:
            with self.accelerator.autocast():
                for start in range(0, len(prompts), size):
                    part = prompts[start : start + size], seeds[start : start + size]
                    completions += sample(
                        self.model, *part, sampling, context.record.vocabulary, self.args.device, others_busy
                    )
        finally:
            self.model.train(was_training)
        return completions

    def held_out(self, between_batches: Callable[[], None]) -> dict[str, float]:
        context, examples, totals = self.context, self.context.eval_rows, []
        size = min(EVAL_BATCH, math.ceil(len(examples) / context.world))
        for start in range(context.rank * size, context.rank * size + len(examples), size * context.world):
            between_batches()
            # Every rank answers a full batch, as FSDP needs; what runs past the end is dropped.
            rows = [examples.row(number % len(examples)) for number in range(start, start + size)]
            ids = self.shrinking(lambda: self.complete([row.prompt_ids for row in rows], greedy=True))  # noqa: B023
            texts = [to_text(context.tokenizer, context.record, each) for each in ids]
            scores = [reward(rows, texts, ids, trainer_state=self.state) for reward in self.rewards]
            totals += weighted_totals(context.config, scores)[: max(0, len(examples) - start)]
        reward = sum(context.gather(sum(totals))) / len(examples)
        return {"loss": 0 - reward, "reward": reward}
