"""Group relative policy optimization, with trl's losses.

Each step samples `num_generations` completions for each of its prompts, scores them, and learns from the differences
within each group. The held-out "loss" is the negative mean reward of the likeliest answers.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from trl import GRPOConfig

from ftlaunch.config.schema import Config
from ftlaunch.data.batches import seed_of
from ftlaunch.data.store import Examples, Row
from ftlaunch.findings import Finding, error, warning
from ftlaunch.generation.generator import BuiltInGenerator, Completion, Generator, Request
from ftlaunch.generation.sampling import Sampling
from ftlaunch.planning.memory import generation_batch
from ftlaunch.recipes.grpo_loss import GrpoLoss
from ftlaunch.rewards.calls import load_rewards, try_rewards, weighted_totals
from ftlaunch.rl.advantages import Advantages, compute_advantages, nanstd
from ftlaunch.rl.episodes import Episode
from ftlaunch.rl.rollout import Rollout
from ftlaunch.training.recipe import Item, Parts, Recipe

LOSSES_OVER_ALL_TOKENS = ("dapo", "cispo", "vespo")
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
WARN_AFTER_STEPS = 3
LOG_COMPLETIONS_EVERY = 10
NO_SPREAD = warning(
    "no_reward_spread",
    "within each group, every completion gets the same reward, so nothing is learned",
    "add a reward that the model can already partly earn, or start from an SFT run's model/",
)
ALL_CUT_OFF = warning(
    "completions_cut_off", "every completion is cut off before it ends", "raise grpo.max_completion_length"
)


class GrpoRecipe(Recipe):
    """Samples episodes at the start of a step, and trains on them for `num_iterations` steps."""

    task = "grpo"
    arguments_type = GRPOConfig
    trainer_class = GrpoLoss
    is_pure = True
    gradient_may_vanish = True

    def __init__(self, parts: Parts, arguments: dict[str, Any]) -> None:
        super().__init__(parts, arguments)
        context = self.context
        record = context.record
        self.rewards = load_rewards(context.config, context.tokenizer)
        device = context.mesh.input_device(self.model)
        self._generator = BuiltInGenerator(self.model, record.shape, record.vocabulary, device=device)
        self._streaks = {NO_SPREAD: 0, ALL_CUT_OFF: 0}

    @classmethod
    def check(cls, config: Config, data: Path) -> list[Finding]:
        findings = try_rewards(config, Examples(data, "train"))
        options = config.trainer_args
        is_filtered = options.get("top_p", 1) < 1 or options.get("top_k") or options.get("min_p")
        if options.get("use_vllm") and is_filtered and options.get("vllm_importance_sampling_correction", True):
            message = "with top_p, top_k or min_p, the importance ratios against vLLM would be biased"
            findings.append(error("config", message, "add trainer_args.vllm_importance_sampling_correction=false"))
        return findings

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        config = self.context.config
        defaults = {"router_aux_loss_coef": 0.0, "disable_dropout": False, "beta": 0.0}
        own = {
            "num_generations": config.grpo.num_generations,
            "max_completion_length": config.grpo.max_completion_length,
            "per_device_train_batch_size": config.batch_size // self.context.world,
        }
        trainer = GrpoLoss.around(self.trainer_class)(parts, self.arguments_type(**defaults | arguments | own))
        trainer.eos_token_ids = self.context.record.vocabulary.end_ids
        return trainer

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        return [Item(examples.row(row), int(examples.lengths[row]), weight=1) for row in rows]

    def local_batch(self, step: int, rows: list[int]) -> list[Item]:
        """Samples this rank's episodes, unless the last ones are to serve again. An item's value is its place."""
        if (step - 1) % self.args.num_iterations == 0:
            self._prepare_batch(step, self._sample(step, rows))
        self.step_result.values |= self._figures
        lengths = self._batch["prompt_mask"].sum(1) + self._batch["completion_mask"].sum(1)
        return [Item(place, tokens, weight=1) for place, tokens in enumerate(lengths.tolist())]

    def loss(self, model: Any, values: list[int]) -> torch.Tensor:
        args = self.args
        batch = {name: value[values] if value.ndim else value for name, value in self._batch.items()}
        if not (args.beta or args.use_vllm):
            # Without an advantage a completion adds nothing to the loss or its gradient, so it is not computed.
            batch["completion_mask"] = batch["completion_mask"] * (batch["advantages"] != 0)[:, None]
        loss, metrics = self.trainer.loss_and_metrics(model, batch)
        if args.beta:
            self.sums["kl"] += metrics["kl"] * len(values)
        # trl has already divided these by all tokens of the batch; the others are means over the micro-batch.
        count = len(self._batch["advantages"]) if args.loss_type in LOSSES_OVER_ALL_TOKENS else len(values)
        total: torch.Tensor = loss * count
        return total

    def evaluation_batches(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        size = generation_batch(max(1, len(items)) * self.context.world, self.plan)
        return [items[start : start + size] for start in range(0, len(items), size)]

    def evaluate(self, model: Any, values: list[Row]) -> torch.Tensor:
        greedy = Sampling(max_new_tokens=self.args.max_completion_length)
        with torch.autocast(self.context.device.type, enabled=False):  # A reward may run a model of its own.
            episodes = self._rollout(self).run(values, [0] * len(values), greedy, self.state)
        by_reward = list(zip(*(episode.rewards for episode in episodes), strict=True))
        total = sum(weighted_totals(self.context.config, by_reward))
        self.sums["reward"] += total
        return torch.tensor(-total)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Generates with the model that is being trained, in its precision, and in batches that fit the plan."""
        context = self.context
        context.heartbeat.micro_batch_size = 0
        self._generator.batch_size = generation_batch(len(requests) * context.world, self.plan)
        with self._generator.running(), self.trainer.accelerator.autocast(), context.mesh.uneven_passes(self.model):
            return self._generator.generate(requests, sampling)

    def _rollout(self, generator: Generator) -> Rollout:
        return Rollout(generator, self.rewards, self.context.tokenizer, self.context.record.vocabulary)

    def _sample(self, step: int, rows: list[int]) -> list[Episode]:
        """Samples this rank's stretch of the global batch, in which each of `rows` has a group of episodes."""
        context = self.context
        args = self.args
        count = args.per_device_train_batch_size
        places = range(context.rank * count, (context.rank + 1) * count)
        chosen = [context.train_rows.row(rows[place // args.num_generations]) for place in places]
        seeds = [seed_of(context.config.train.seed, step, place, 0) for place in places]
        shaping = {name: getattr(args, name) for name in SAMPLING_FIELDS}
        sampling = Sampling(max_new_tokens=args.max_completion_length, **shaping)
        generator = self.trainer if args.use_vllm or args.generation_kwargs else self
        return self._rollout(generator).run(chosen, seeds, sampling, self.state)

    def _prepare_batch(self, step: int, episodes: list[Episode]) -> None:
        """Compares this rank's episodes with those of all ranks, and keeps them as the batch that `loss` takes."""
        context = self.context
        args = self.args
        batch = self.trainer.batch_of(episodes, self.plan.micro_batch_size)
        own = [(episode.rewards, episode.completion) for episode in episodes]
        scores, completions = zip(*(each for of_rank in context.all_gather(own) for each in of_rank), strict=True)
        rewards = torch.tensor([[math.nan if score is None else score for score in each] for each in scores])
        weights = torch.tensor(context.config.grpo.reward_weights or [1.0] * len(self.rewards))
        advantages = compute_advantages(
            rewards, weights, args.num_generations, args.scale_rewards, args.multi_objective_aggregation
        )

        learned = [each for each in completions if each.has_ended or not args.mask_truncated_completions]
        batch["num_items_in_batch"] = torch.tensor(sum(len(each.tokens) for each in learned), device=args.device)
        batch["advantages"] = advantages.values.view(context.world, -1)[context.rank].to(args.device)
        self._batch = batch
        self._figures = {
            "reward": advantages.totals.nanmean().item(),
            "reward_std": nanstd(advantages.totals, 0).item(),
            "completion_tokens": sum(len(each.tokens) for each in completions) / len(completions),
        }
        for reward, mean in zip(self.rewards, rewards.nanmean(0).tolist(), strict=True):
            self._figures[f"rewards/{reward.name}"] = mean
        self._warn_if_lasting(step, NO_SPREAD, bool((advantages.spreads.abs() <= 1e-8).all()))
        self._warn_if_lasting(step, ALL_CUT_OFF, not any(each.has_ended for each in completions))
        if context.rank == 0 and (step == 1 or step % LOG_COMPLETIONS_EVERY == 0):
            self._log_group(step, episodes[: args.num_generations], advantages)

    def _warn_if_lasting(self, step: int, finding: Finding, holds: bool) -> None:
        """Warns once a condition has held for several batches in a row."""
        self._streaks[finding] = self._streaks[finding] + 1 if holds else 0
        if self._streaks[finding] == min(WARN_AFTER_STEPS, self.context.record.total_steps):
            self.context.warn(step, finding)

    def _log_group(self, step: int, group: list[Episode], advantages: Advantages) -> None:
        """Appends the step's first group to `logs/completions.jsonl`."""
        decode = self.context.tokenizer.decode
        completions = [
            {"text": decode(episode.completion.tokens), "advantage": round(advantage, 3)}
            for episode, advantage in zip(group, advantages.values.tolist(), strict=False)
        ]
        line = {"step": step, "prompt": decode(group[0].row.prompt_ids), "completions": completions}
        self.context.run.logs.mkdir(exist_ok=True)
        with (self.context.run.logs / "completions.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
