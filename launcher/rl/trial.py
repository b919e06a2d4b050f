"""Tries the user's rewards, tools and environment on a few rows, before any weights load."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

from transformers import TrainerState

from ftlaunch.data.store import Examples
from ftlaunch.findings import Finding, Refusal, error, warning
from ftlaunch.generation.generator import Answer, Completion, Request, Sampling
from ftlaunch.processes.hosts import CallFailed
from ftlaunch.rewards.hosted import Scored
from ftlaunch.rl.episodes import Problem
from ftlaunch.rl.patience import Onlooker
from ftlaunch.rl.playing import Played
from ftlaunch.rl.rollout import Rollout, Stage, held_out_problem, plain_state
from ftlaunch.rl.scoring import is_function

ROWS = 3
WRONG = "I do not know."
FORMATTED = "<think>\nLet me see.\n</think>\n<answer>\n{}\n</answer>"


@dataclass
class Trial:
    findings: list[Finding] = field(default_factory=list)
    takes_messages: dict[str, bool] = field(default_factory=dict)
    gpu_gib: float = 0.0
    """What the user's rewards took on a GPU, in their own process."""
    added_tokens: int = 0
    """The most that tools and the environment added to a prompt."""
    template_steps: set[str] = field(default_factory=set)
    has_tools: bool = False


class _Script:
    """A session that answers with given texts, in place of a model."""

    def __init__(self, texts: list[str], tokenizer: Any, end_id: int) -> None:
        self._completions = cycle([*tokenizer.encode(text, add_special_tokens=False), end_id] for text in texts)

    def submit(self, request: Request, sampling: Sampling) -> Answer:
        tokens = next(self._completions)
        return Answer(request, sampling, len(tokens), Completion(tokens, True, [0.0] * len(tokens)), is_finished=True)

    def step(self) -> list[Answer]:
        return []


def try_rollout(stage: Stage, examples: Examples, is_continued: bool) -> Trial:
    """Returns what the trial has shown. A run that `is_continued` will wait out an outage, and so is not refused."""
    trial = Trial()
    impatient = replace(stage.config, grpo=replace(stage.config.grpo, outage_seconds=0, max_turns=1))
    try:
        with closing(Rollout(replace(stage, config=impatient), Onlooker())) as rollout:
            _try(rollout, stage, examples, trial)
    except Refusal as refusal:
        trial.findings += refusal.findings
    if is_continued:
        trial.takes_messages = dict(stage.takes_messages) | trial.takes_messages
        trial.findings = [
            warning(each.code, each.message) if each.code == "reward" else each for each in trial.findings
        ]
    return trial


def _try(rollout: Rollout, stage: Stage, examples: Examples, trial: Trial) -> None:
    functions = []
    for spec in stage.config.grpo.rewards:
        try:
            rollout.rewards.load(spec)
            functions += [spec] if is_function(spec) else []
        except Refusal as refusal:
            trial.findings += refusal.findings
    if not trial.findings:
        rollout.load_rewards()

    rows = [held_out_problem(examples, row) for row in range(min(ROWS, len(examples)))]
    answers = [each.row.reference or "42" for each in rows]
    texts = [text for answer in answers for text in (answer, WRONG, FORMATTED.format(answer))]
    ordinary = _play(rollout, stage, [problem for problem in rows for _ in range(3)], texts)
    empty = _play(rollout, stage, rows[:1], [""])
    trial.added_tokens = max(len(each.episode.prompt_ids) - len(each.problem.row.prompt_ids) for each in ordinary)
    for outfit in rollout.player.outfits.values():
        if outfit.tools:
            trial.has_tools = True
            rollout.dialogue.result_ids([{"role": "tool", "name": "find", "content": "It is here."}], outfit.tools)
    trial.template_steps = rollout.dialogue.steps

    for spec in functions:
        prefers_messages = stage.takes_messages.get(spec, stage.config.grpo.has_turns)
        as_messages, result = _settle_form(rollout, spec, ordinary, prefers_messages, spec in stage.takes_messages)
        columns = ", ".join(rows[0].row.columns)
        fix = f"take `completions` and any of the columns ({columns}), and return one number for each completion"
        if isinstance(result, Scored):
            trial.takes_messages[spec] = as_messages
            result = rollout.rewards.try_once(spec, [*empty, *ordinary[1:3]], plain_state(TrainerState()), as_messages)
            fix = "it was given an empty completion, which a model may write: return a number for that too"
        if isinstance(result, CallFailed):
            is_slow = not (result.failed.frames or result.failed.may_be_bug)
            fix = "mend it; if it only needs more time, raise grpo.reward_seconds" if is_slow else fix
            trial.findings.append(error("reward", "\n".join(filter(None, [str(result), result.failed.frames])), fix))
    trial.gpu_gib = rollout.rewards.gpu_gib()


def _play(rollout: Rollout, stage: Stage, problems: list[Problem], texts: list[str]) -> list[Played]:
    script = _Script(texts, stage.tokenizer, stage.vocabulary.end_ids[0])
    return rollout.player.play(script, problems, Sampling(max_new_tokens=stage.config.grpo.max_completion_length))


def _settle_form(
    rollout: Rollout, spec: str, played: list[Played], prefers_messages: bool, is_settled: bool
) -> tuple[bool, Scored | CallFailed]:
    """Returns whether a function takes messages, and its result in that form.

    It gets the form that it really responds to. A form that `is_settled` is kept for as long as it works at all.
    """
    results = {}
    for as_messages in (prefers_messages, not prefers_messages):
        result = results[as_messages] = rollout.rewards.try_once(spec, played, plain_state(TrainerState()), as_messages)
        works, fits, responds = _merits(result)
        may_be_form = isinstance(result, Scored) or result.failed.may_be_bug
        if (works and fits and (responds or is_settled)) or not may_be_form:
            break
    best = max(results, key=lambda form: _merits(results[form]))
    return best, results[best]


def _merits(result: Scored | CallFailed) -> tuple[bool, bool, bool]:
    """Says whether a call worked, treated its arguments as what they are, and told completions apart."""
    if isinstance(result, CallFailed):
        return False, False, False
    return True, not result.wants_other_form, len(set(result.scores)) > 1
