"""A step's episodes: read back if it has had them before, or else played by all ranks, checked and stored."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ftlaunch.common.files import digest_of
from ftlaunch.common.serialization import write_json
from ftlaunch.data.batches import seed_of
from ftlaunch.failures.causes import Interrupted
from ftlaunch.findings import Finding, Refusal, warning
from ftlaunch.generation.generator import Sampling
from ftlaunch.recipes.grpo_gap import add_trainer_log_probs, check_engine_gap
from ftlaunch.rl import stored
from ftlaunch.rl.advantages import EPSILON
from ftlaunch.rl.episodes import Episode, Problem
from ftlaunch.rl.figures import failing_tools, figures_of, flat_groups, readable
from ftlaunch.rl.patience import Onlooker
from ftlaunch.rl.rollout import Result, Rollout, Stage
from ftlaunch.run import checkpoints, history
from ftlaunch.training.context import Context
from ftlaunch.training.engines import engine_of, give_up_if_stopped, report_trouble
from ftlaunch.training.lr_cuts import LrCuts
from ftlaunch.training.random_state import random_state
from ftlaunch.training.recipe import Recipe, StepAbandoned

T = TypeVar("T")
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
GENERATION_KWARGS = (*SAMPLING_FIELDS, "frequency_penalty", "presence_penalty")
RESAMPLING_ROUNDS = 3
LOG_EVERY = 10


class EpisodeSource:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        context = self._context = recipe.context
        self._failing_tools: set[str] = set()
        record = context.record
        stage = Stage(
            config=context.config,
            tokenizer=context.tokenizer,
            vocabulary=record.vocabulary,
            shape=replace(record.shape, max_positions=recipe.plan.engine.max_length)
            if recipe.plan.engine
            else record.shape,
            takes_messages=record.rewards_take_messages,
            working_directory=record.working_directory,
            scratch=context.job.scratch,
            environment=_own_gpu_only(context),
        )
        onlooker = Onlooker(
            on_wait=context.heartbeat.beat,
            on_pause=partial(give_up_if_stopped, context),
            on_trouble=partial(report_trouble, context, "reward"),
        )
        self.rollout = Rollout(stage, onlooker)
        self.rollout.load_rewards()
        self.engine = engine_of(recipe)

    def batch_for(self, step: int, rows: list[int]) -> stored.Batch:
        """Returns the episodes of all ranks for the batch that begins at this step. Every rank must call it."""
        context = self._context
        lineage = self._lineage(step)
        batch = stored.read_batch(context.run.episodes, step) if context.rank == 0 else None
        is_in_use = step <= self._recipe.state.global_step  # A run that was made longer has stopped within the batch.
        batch = context.all_gather(batch if batch and (batch.lineage == lineage or is_in_use) else None)[0]
        if batch:
            return batch

        restore_random_state = random_state(context)  # A step that reads its episodes back draws nothing for them.
        batch = self._sample(step, rows, lineage)
        restore_random_state()
        if context.rank == 0:
            stored.write_batch(context.run.episodes, step, batch)
            # The newest checkpoint may turn out to be damaged.
            oldest = min(checkpoints.saved_steps(context.run.checkpoints)[1:2], default=0)
            stored.prune(context.run.episodes, oldest + 1 - oldest % context.config.workload.steps_per_batch)
            self._log(step, batch.episodes)
            self._warn_of_failing_tools(step, batch.episodes)
        return batch

    def likeliest(self, problems: Sequence[Problem]) -> list[Episode]:
        """Plays these problems on this rank alone, always with the likeliest token."""
        greedy = Sampling(max_new_tokens=self._recipe.args.max_completion_length)
        return self.rollout.run(self.engine.session(len(problems)), problems, greedy, self._recipe.state).episodes

    def own_share(self, everyones: Sequence[T]) -> Sequence[T]:
        context = self._context
        start, end = (len(everyones) * rank // context.world for rank in (context.rank, context.rank + 1))
        return everyones[start:end]

    def _lineage(self, step: int) -> str:
        """Stands for all that a resume can change, and that would give this step other weights to sample from."""
        context = self._context
        rollbacks = checkpoints.rollbacks_before(context.run.checkpoints, step)
        return digest_of([context.record.total_steps, rollbacks, LrCuts(context.run).share_at(step - 1)])

    def _sample(self, step: int, rows: list[int], lineage: str) -> stored.Batch:
        recipe = self._recipe
        size = recipe.args.num_generations
        self.engine.update()
        played = self._play(step, rows, round_number=0)
        figures = figures_of(played.episodes, self.rollout.weights, size, played.metrics)
        episodes = played.episodes
        retries = played.retries
        if self._context.config.grpo.resample:
            first_draw = list(episodes)
            retries += self._replace_flat_groups(step, episodes)
            figures["resampled"] = float(
                np.mean([new is not old for new, old in zip(episodes, first_draw, strict=True)])
            )
        figures["retries"] = retries

        own = self.own_share(episodes)
        if recipe.plan.engine:
            figures["sampler_kl"] = check_engine_gap(recipe, own, step)
        serves_later_steps = self._context.config.workload.steps_per_batch > 1
        if serves_later_steps:
            add_trainer_log_probs(recipe, own)
        if recipe.plan.engine or serves_later_steps:
            episodes = [episode for of_rank in self._context.all_gather(own) for episode in of_rank]
        return stored.Batch(lineage=lineage, episodes=episodes, figures=figures)

    def _replace_flat_groups(self, step: int, episodes: list[Episode]) -> int:
        """Plays other rows in place of those that teach nothing, as DAPO does. Returns how many calls were retried."""
        context = self._context
        size = self._recipe.args.num_generations
        draws = np.random.RandomState(seed_of(context.config.train.seed, step, 0, 1))
        retries = 0
        for number in range(1, 1 + RESAMPLING_ROUNDS):
            flat = np.flatnonzero(flat_groups(episodes, self.rollout.weights, size)).tolist()
            if not flat:
                break
            played = self._play(step, draws.randint(len(context.train_rows), size=len(flat)).tolist(), number)
            retries += played.retries
            for place, is_flat in enumerate(flat_groups(played.episodes, self.rollout.weights, size)):
                if not is_flat:
                    episodes[flat[place] * size : (flat[place] + 1) * size] = played.episodes[place * size :][:size]
        return retries

    def _play(self, step: int, rows: list[int], round_number: int) -> Result:
        """Shares out a group of episodes for each row, and returns those of all ranks."""
        context = self._context
        recipe = self._recipe
        size = recipe.args.num_generations
        examples = context.train_rows
        seed = partial(seed_of, context.config.train.seed, step)
        problems = [
            Problem(
                examples.row(rows[place // size]),
                examples.origin(rows[place // size]),
                seed=seed(place, 2 * round_number),
                group_seed=seed(place // size, 2 * round_number, 1),
            )
            for place in self.own_share(range(size * len(rows)))
        ]
        outcome: Result | list[Finding]
        try:
            outcome = self.rollout.run(self.engine.session(len(problems)), problems, self._sampling(), recipe.state)
        except Refusal as refusal:
            outcome = list(refusal.findings)
        except Interrupted:
            outcome = []
        outcomes = context.all_gather(outcome)
        results = [each for each in outcomes if isinstance(each, Result)]
        if len(results) < len(outcomes):
            raise StepAbandoned([finding for each in outcomes if isinstance(each, list) for finding in each][:1])

        metrics = defaultdict[str, list[float]](list)
        for result in results:
            for name, values in result.metrics.items():
                metrics[name] += values
        episodes = [episode for result in results for episode in result.episodes]
        return Result(episodes, metrics, sum(result.retries for result in results))

    def _sampling(self) -> Sampling:
        args = self._recipe.args
        shaping = {name: getattr(args, name) for name in SAMPLING_FIELDS} | (args.generation_kwargs or {})
        return Sampling(max_new_tokens=args.max_completion_length, log_prob_temperature=args.temperature, **shaping)

    def _warn_of_failing_tools(self, step: int, episodes: list[Episode]) -> None:
        """A tool's error goes to the model, which would hide a bug in the tool. A single one may be the model's."""
        for name, errors in failing_tools(episodes).items():
            if len(errors) > 1 and name not in self._failing_tools:
                self._failing_tools.add(name)
                message = f"all {len(errors)} calls of the tool {name} in step {step} failed, as in {errors[0]:.200}"
                fix = "mend the tool, unless it is the model that calls it wrongly"
                self._context.warn(step, warning("tool_errors", message, fix))

    def _log(self, step: int, episodes: list[Episode]) -> None:
        """Keeps the best and the worst episode for the report, and now and then logs a whole group."""
        context = self._context
        args = self._recipe.args
        ranked = sorted(episodes, key=self.rollout.total)
        shown = {"step": step, "best": readable(ranked[-1]), "worst": readable(ranked[0])}
        highlights = history.stored(context.run.highlights_file) if step > 1 else {}
        write_json(context.run.highlights_file, highlights | {"late" if "early" in highlights else "early": shown})

        number = (step - 1) // context.config.workload.steps_per_batch + 1
        if number == 1 or number % LOG_EVERY == 0:
            group = episodes[: args.num_generations]
            totals = list(map(self.rollout.total, group))
            decode = context.tokenizer.decode
            completions = [
                {"text": decode(each.tokens), "advantage": round(advantage, 3), "rewards": each.rewards, **each.extras}
                for each, advantage in zip(group, _standardized(totals), strict=True)
            ]
            line = {"step": step, "prompt": decode(group[0].prompt_ids), "completions": completions}
            context.run.logs.mkdir(exist_ok=True)
            with (context.run.logs / "completions.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")


def _standardized(totals: list[float]) -> list[float]:
    return list(((np.array(totals) - np.mean(totals)) / (np.std(totals, ddof=1) + EPSILON)).tolist())


def _own_gpu_only(context: Context) -> dict[str, str]:
    """Returns the variable under which `cuda` means this worker's GPU to the user's code."""
    if context.device.type != "cuda":
        return {}
    name = "HIP_VISIBLE_DEVICES" if context.record.machine.torch.hip else "CUDA_VISIBLE_DEVICES"
    index = context.device.index or 0
    return {name: os.environ[name].split(",")[index] if name in os.environ else str(index)}
