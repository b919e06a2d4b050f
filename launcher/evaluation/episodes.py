"""Plays and scores held-out rows as GRPO's own evaluations do, with the run's tools, environment and rewards."""

import weakref
from collections.abc import Sequence
from dataclasses import replace

from transformers import TrainerState

from ftlaunch.common.terminal import print_findings
from ftlaunch.evaluation.eval_rows import EvalRows
from ftlaunch.evaluation.measures import Measure
from ftlaunch.findings import Refusal, has_errors, warning
from ftlaunch.generation.generator import Generator, Sampling
from ftlaunch.inference.models import TrainedRun
from ftlaunch.inference.progress import Advance
from ftlaunch.rl.episodes import Episode
from ftlaunch.rl.patience import Onlooker
from ftlaunch.rl.rollout import Rollout, Stage, held_out_problem
from ftlaunch.rl.trial import try_rollout

ROWS_AT_ONCE = 64


class HeldOutEpisodes:
    """It tries the rewards on the rows first, so that a mistake shows before any weights load."""

    def __init__(self, trained: TrainedRun, rows: EvalRows) -> None:
        record = trained.record
        stage = Stage(
            config=trained.config,
            tokenizer=trained.tokenizer,
            vocabulary=record.vocabulary,
            shape=record.shape,
            takes_messages=record.rewards_take_messages,
            working_directory=record.working_directory,
        )
        trial = try_rollout(stage, rows.examples, is_continued=False)
        if has_errors(trial.findings):
            raise Refusal(*trial.findings)
        onlooker = Onlooker(on_trouble=lambda message: print_findings([warning("reward", message)]))
        self._rollout = Rollout(replace(stage, takes_messages=trial.takes_messages), onlooker)
        weakref.finalize(self, self._rollout.close)
        self._rollout.load_rewards()
        self._rows = rows
        self._state = TrainerState(global_step=trained.result.step, max_steps=record.total_steps)
        self.code_checksums = self._rollout.code_checksums

    def play(self, generator: Generator, places: Sequence[int], max_tokens: int, advance: Advance) -> list[Episode]:
        """Returns an episode of likeliest tokens for each of the rows at these places."""
        problems = [held_out_problem(self._rows.examples, self._rows.numbers[place]) for place in places]
        greedy = Sampling(max_new_tokens=max_tokens)
        episodes = []
        for start in range(0, len(problems), ROWS_AT_ONCE):
            some = problems[start : start + ROWS_AT_ONCE]
            episodes += self._rollout.run(generator.session(), some, greedy, self._state).episodes
            advance(len(some))
        return episodes

    def measures(self, episodes: Sequence[Episode]) -> dict[str, Measure]:
        totals = list(map(self._rollout.total, episodes))
        measures = {"loss": Measure([0 - total for total in totals]), "reward": Measure(totals)}
        for name in self._rollout.weights:
            scores = [each.rewards.get(name) for each in episodes]
            applies = [float(score is not None) for score in scores]  # As in training, None is no score of 0.
            if any(applies):
                measures[f"rewards/{name}"] = Measure([score or 0.0 for score in scores], applies)
        if self._rollout.player.outfits:
            measures["turns"] = Measure([float(each.turns) for each in episodes])
        return measures
