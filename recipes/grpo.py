"""Group relative policy optimization, with trl's advantages and losses.

Each step samples `num_generations` completions for each of its prompts, scores them, and learns from the differences
within each group. The held-out "loss" is the negative mean reward of the likeliest answers.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from trl import GRPOConfig

from ftlaunch.compute.sampling import Sampling, sample
from ftlaunch.config.schema import Config
from ftlaunch.data.batches import seed_of
from ftlaunch.data.store import Examples, Row
from ftlaunch.findings import Finding, error
from ftlaunch.inference.answers import to_text
from ftlaunch.planning.memory import generation_batch
from ftlaunch.recipes import trl_adapter
from ftlaunch.rewards.calls import load_rewards, try_rewards, weighted_totals
from ftlaunch.training.recipe import Item, Parts, Recipe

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


class GrpoRecipe(Recipe):
    task = "grpo"
    arguments_type, trainer_class = GRPOConfig, trl_adapter.import_grpo_trainer()

    @classmethod
    def check(cls, config: Config, data: Path) -> list[Finding]:
        findings, options = try_rewards(config, Examples(data, "train")), config.trainer_args
        is_filtered = options.get("top_p", 1) < 1 or options.get("top_k") or options.get("min_p")
        if options.get("use_vllm") and is_filtered and options.get("vllm_importance_sampling_correction", True):
            message = "with top_p, top_k or min_p, the importance ratios against vLLM would be biased"
            findings.append(error("config", message, "add trainer_args.vllm_importance_sampling_correction=false"))
        return findings

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        config = self.context.config
        self.rewards = load_rewards(config, self.context.tokenizer)
        self._streaks = dict.fromkeys(WARNINGS, 0)
        own = {
            "num_generations": config.grpo.num_generations,
            "max_completion_length": config.grpo.max_completion_length,
            "reward_weights": config.grpo.reward_weights or None,
            "per_device_train_batch_size": config.batch_size // self.context.world,
        }
        defaults = {"router_aux_loss_coef": 0.0, "disable_dropout": False, "beta": 0.0}
        args = self.arguments_type(**defaults | arguments | own)
        rewards = [reward.for_trl(self._decode) for reward in self.rewards]
        return trl_adapter.create_trainer(self.trainer_class, parts, args, reward_funcs=rewards)

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        return [Item(examples.row(row), int(examples.lengths[row]), weight=1) for row in rows]

    def local_batch(self, step: int, rows: list[int]) -> list[Item]:
        """Samples this rank's completions. An item's value is its place among them."""
        if (step - 1) % self.args.num_iterations == 0:
            self._roll_out(step, rows)
        self.step_result.values |= self._figures
        lengths = (self._batch["prompt_mask"].sum(1) + self._batch["completion_mask"].sum(1)).tolist()
        return [Item(place, tokens, weight=1) for place, tokens in enumerate(lengths)]

    def loss(self, model: Any, values: list[int]) -> torch.Tensor:
        args, batch = self.args, {name: value[values] if value.ndim else value for name, value in self._batch.items()}
        if not (args.beta or args.use_vllm):
            # Without an advantage a completion adds nothing to the loss or its gradient, so it is not computed.
            batch["completion_mask"] = batch["completion_mask"] * (batch["advantages"] != 0)[:, None]
        loss, metrics = trl_adapter.compute_loss(self.trainer, model, batch)
        if args.beta:
            self.sums["kl"] += metrics["kl"] * len(values)
        # trl has already divided these by all tokens of the batch; the others are means over the micro-batch.
        return loss * (len(self._batch["advantages"]) if args.loss_type in LOSSES_OVER_ALL_TOKENS else len(values))

    def evaluate(self, model: Any, values: list[Row]) -> torch.Tensor:
        ids = self.complete([row.prompt_ids for row in values], greedy=True)
        texts = [self._decode(each) for each in ids]
        with torch.autocast(self.context.device.type, enabled=False):  # A reward may run a model of its own.
            scores = [reward(values, texts, ids, trainer_state=self.state) for reward in self.rewards]
        total = sum(weighted_totals(self.context.config, scores))
        self.sums["reward"] += total
        return torch.tensor(-total)

    def _decode(self, ids: list[int]) -> str:
        return to_text(self.context.tokenizer, self.context.record, ids)

    def _roll_out(self, step: int, rows: list[int]) -> None:
        context, count = self.context, self.args.per_device_train_batch_size
        places = range(context.rank * count, (context.rank + 1) * count)
        chosen = [context.train_rows.row(rows[place // self.args.num_generations]) for place in places]
        self._seeds = [seed_of(context.config.train.seed, step, place, 0) for place in places]
        size = self.plan.micro_batch_size
        self._batch, metrics = trl_adapter.generate_and_score(self.trainer, chosen, self.complete, size)
        self._figures = {
            "reward": metrics["reward"],
            "reward_std": metrics["reward_std"],
            "completion_tokens": metrics["completions/mean_length"],
            **{f"rewards/{reward.name}": metrics[f"rewards/{reward.name}/mean"] for reward in self.rewards},
        }
        for metric, (code, message, fix) in WARNINGS.items():
            self._streaks[metric] = self._streaks[metric] + 1 if metrics[metric] == 1 else 0
            if self._streaks[metric] == min(WARN_AFTER_STEPS, context.record.total_steps):
                context.event("warning", code=code, message=message, fix=fix, step=step)
        if context.rank == 0 and (step == 1 or step % LOG_COMPLETIONS_EVERY == 0):
            self._log_completions(step, chosen[0].prompt_ids)

    def _log_completions(self, step: int, prompt_ids: list[int]) -> None:
        """Appends the step's first group to `logs/completions.jsonl`."""
        context, batch = self.context, self._batch
        group = list(zip(batch["completion_ids"], batch["completion_mask"], batch["advantages"].tolist(), strict=True))
        completions = [
            {"text": context.tokenizer.decode(ids[mask.bool()]), "advantage": round(advantage, 3)}
            for ids, mask, advantage in group[: self.args.num_generations]
        ]
        line = {"step": step, "prompt": context.tokenizer.decode(prompt_ids), "completions": completions}
        context.run.logs.mkdir(exist_ok=True)
        with (context.run.logs / "completions.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def complete(self, prompts: list[list[int]], greedy: bool = False) -> list[list[int]]:
        """Samples one completion for each prompt."""
        context = self.context
        sampling = Sampling(max_new_tokens=self.args.max_completion_length)
        if not greedy:
            sampling = replace(sampling, **{name: getattr(self.args, name) for name in SAMPLING_FIELDS})
        seeds = [0] * len(prompts) if greedy else self._seeds
        size = generation_batch(len(prompts) * context.world, self.plan)
        others_busy = (lambda busy: any(context.all_gather(busy))) if self.plan.strategy == "fsdp" else None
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
