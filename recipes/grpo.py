"""Group relative policy optimization, with trl's losses.

Each step plays `num_generations` episodes for each of its prompts, scores them, and learns from the differences
within each group. The held-out "loss" is the negative mean reward of the likeliest answers.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from trl import GRPOConfig

from ftlaunch.config.schema import Config
from ftlaunch.data.store import Examples
from ftlaunch.findings import Finding, error
from ftlaunch.planning.memory import generation_batch
from ftlaunch.recipes.grpo_entropy import EntropyTerms
from ftlaunch.recipes.grpo_episodes import GENERATION_KWARGS, EpisodeSource
from ftlaunch.recipes.grpo_loss import GrpoLoss, k3
from ftlaunch.recipes.grpo_reference import MovingReference
from ftlaunch.rl.advantages import compute_advantages
from ftlaunch.rl.episodes import Episode, Problem
from ftlaunch.rl.figures import reward_table
from ftlaunch.rl.rollout import held_out_problem
from ftlaunch.training.recipe import Item, Parts, Recipe

LOSSES_OVER_ALL_TOKENS = ("dapo", "cispo", "vespo")


class GrpoRecipe(Recipe):
    """Plays episodes at the start of a step, for that step or, as trl's settings say, for several."""

    task = "grpo"
    arguments_type = GRPOConfig
    trainer_class = GrpoLoss
    is_pure = True
    gradient_may_vanish = True

    def __init__(self, parts: Parts, arguments: dict[str, Any]) -> None:
        super().__init__(parts, arguments)
        self._source = EpisodeSource(self)
        self._entropy = EntropyTerms(self)
        self._reference = MovingReference(self)
        self._sampled_for: int | None = None
        """The first step of the batch that is in use."""
        self._prepared_for: tuple[int, int] | None = None
        """That step, and the part of the batch that `loss` learns from."""

    @classmethod
    def check(cls, config: Config, data: Path) -> list[Finding]:
        options = config.trainer_args
        findings = []
        if others := set(options.get("generation_kwargs") or ()) - set(GENERATION_KWARGS):
            message = f"trainer_args.generation_kwargs has {', '.join(sorted(others))}, which the sampler does not take"
            findings.append(error("config", message, f"keep to {', '.join(GENERATION_KWARGS)}"))
        if options.get("sync_ref_model") and (config.lora.enabled or not options.get("beta")):
            message = "as in trl, trainer_args.sync_ref_model needs a reference that is a model of its own"
            findings.append(error("config", message, "add lora.enabled=false and a trainer_args.beta, or leave it out"))
        return findings

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        config = self.context.config
        defaults = {"router_aux_loss_coef": 0.0, "disable_dropout": False, "beta": 0.0}
        own: dict[str, Any] = {
            "num_generations": config.grpo.num_generations,
            "max_completion_length": config.grpo.max_completion_length,
            "per_device_train_batch_size": config.batch_size // self.context.world,
            "use_vllm": bool(self.plan.engine),
        }
        if arguments.get("loss_type") == "bnpo":  # It is DAPO's loss within a micro-batch, and here all are one.
            own["loss_type"] = "dapo"
        return GrpoLoss.around(self.trainer_class)(parts, self.arguments_type(**defaults | arguments | own))

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        problems = [held_out_problem(examples, row) for row in rows]
        return [
            Item(problem, int(examples.lengths[row]), weight=1) for problem, row in zip(problems, rows, strict=True)
        ]

    def local_batch(self, step: int, rows: list[int]) -> list[Item]:
        """Gets this rank's episodes, unless the last ones are to serve again. An item's value is its place."""
        self._reference.move_before(step)
        workload = self.context.config.workload
        first_step = step - (step - 1) % workload.steps_per_batch
        part = (step - 1) % workload.parts_per_batch
        if first_step != self._sampled_for:
            self._sampled = self._source.batch_for(first_step, rows)
            self._sampled_for = first_step
        if (first_step, part) != self._prepared_for:
            self._prepare(self._sampled.episodes, part)
            self._prepared_for = (first_step, part)
        self.step_result.values |= self._sampled.figures | self._entropy.prepare(step, self._batch)
        lengths = self._batch["prompt_mask"].sum(1) + self._batch["completion_mask"].sum(1)
        return [Item(place, tokens, weight=1) for place, tokens in enumerate(lengths.tolist())]

    def loss(self, model: Any, values: list[int]) -> torch.Tensor:
        args = self.args
        batch = {name: value[values] if value.ndim else value for name, value in self._batch.items()}
        if self._skips_flat_episodes:
            batch["completion_mask"] = batch["completion_mask"] * (batch["advantages"] != 0)[:, None]
        loss, metrics = self.trainer.loss_and_metrics(model, batch)
        self._add_figures(batch, metrics)
        # trl has already divided these by all tokens of the batch; the others are means over the micro-batch.
        count = len(self._batch["advantages"]) if args.loss_type in LOSSES_OVER_ALL_TOKENS else len(values)
        total: torch.Tensor = loss * count - self._entropy.bonus(batch)
        return total

    def evaluation_batches(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        self._source.engine.update()
        size = len(items) if self.plan.engine else generation_batch(len(items) * self.context.world, self.plan)
        return [items[start : start + size] for start in range(0, len(items), max(1, size))]

    def evaluate(self, model: Any, values: list[Problem]) -> torch.Tensor:
        with torch.autocast(self.context.device.type, enabled=False):  # A reward model has a precision of its own.
            total = sum(map(self._source.rollout.total, self._source.likeliest(values)))
        self.sums["reward"] += total
        return torch.tensor(-total)

    def state_dict(self) -> dict[str, Any]:
        return self._entropy.state_dict() | {"reference_moved_after": self._reference.moved_after}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._entropy.load_state_dict(state)
        self._reference.moved_after = state.get("reference_moved_after")
        self._reference.restore()

    def code_checksums(self) -> dict[str, str]:
        return super().code_checksums() | self._source.rollout.code_checksums

    @property
    def _skips_flat_episodes(self) -> bool:
        """Without an advantage an episode adds nothing to the loss or its gradient, and so need not be computed."""
        return not (self.args.beta or self.context.config.workload.needs_entropy)

    def _prepare(self, sampled: list[Episode], part: int) -> None:
        """Compares all episodes that were sampled together, and keeps this rank's share of one part for `loss`."""
        context = self.context
        args = self.args
        weights = self._source.rollout.weights
        advantages = compute_advantages(
            reward_table(sampled, list(weights)),
            torch.tensor(list(weights.values())),
            args.num_generations,
            args.scale_rewards,
            args.multi_objective_aggregation,
        ).values
        all_tokens = [
            sum(each.is_sampled) * (each.has_ended or not args.mask_truncated_completions) for each in sampled
        ]
        places = slice(part * context.config.batch_size, (part + 1) * context.config.batch_size)
        episodes = sampled[places]
        advantages = advantages[places]
        tokens = all_tokens[places]
        batch = self.trainer.batch_of(self._source.own_share(episodes))
        if args.beta:
            batch["ref_per_token_logps"] = self.trainer.reference_log_probs(batch, self.plan.micro_batch_size)
        batch["num_items_in_batch"] = torch.tensor(sum(all_tokens), device=args.device)
        batch["advantages"] = advantages.view(context.world, -1)[context.rank].to(args.device)
        self._batch = batch
        self._tokens = max(1, sum(tokens))
        is_computed = [bool(each) or not self._skips_flat_episodes for each in advantages.tolist()]
        self._computed_tokens = sum(count for count, counts in zip(tokens, is_computed, strict=True) if counts)

    def _add_figures(self, batch: dict[str, torch.Tensor], metrics: dict[str, float]) -> None:
        """Adds a micro-batch's part of the step's means. The runner divides each sum by the number of episodes."""
        episodes = self.context.config.batch_size
        learned = batch["completion_mask"] * batch["tool_mask"]
        clipped = metrics.get("clip_ratio/region_mean", metrics.get("cispo_clip_ratio", 0.0))
        self.sums["clipped"] += clipped * learned.sum() * episodes / self._tokens
        if self.args.beta:
            self.sums["kl"] += metrics["kl"] * len(learned)
        if not self.plan.engine and self._computed_tokens:  # The gap to vLLM is measured before anything is learned.
            trained = batch.get("old_per_token_logps", self.trainer.last_log_probs.detach())
            gaps = k3(trained - batch["sampled_log_probs"]).masked_fill(learned == 0, 0)
            self.sums["sampler_kl"] += gaps.sum() * episodes / self._computed_tokens
