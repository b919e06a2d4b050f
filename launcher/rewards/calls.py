"""Calls rewards, built-in or the user's own, with trl's signature, and names the one that misbehaves."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers import TrainerState

from ftlaunch.common.user_code import load_object
from ftlaunch.config.schema import Config
from ftlaunch.data.final_answer import open_thought
from ftlaunch.data.store import Examples, Row
from ftlaunch.findings import Finding, Refusal, did_you_mean, error, refuse
from ftlaunch.rewards.built_in import BUILT_IN, READ_FINAL_ANSWER
from ftlaunch.rewards.reward_model import load_reward_model, name_of, names_a_model

Scores = list[float | None]
TRIAL_ROWS = 3
PROMPT_END_TOKENS = 16


class RewardError(Exception):
    pass


class Reward:
    def __init__(self, spec: str, config: Config, tokenizer: Any = None) -> None:
        self._tokenizer = tokenizer
        self.spec = spec
        self.name = spec.rpartition(":")[2]
        self._wants_messages = False
        self._function: Callable[..., Any]
        if spec in BUILT_IN:
            self._function = lambda completions, reference, **_: [
                BUILT_IN[spec](text, expected or "", config.grpo)
                for text, expected in zip(completions, reference, strict=True)
            ]
        elif names_a_model(spec):
            model = load_reward_model(spec, config.model.trust_remote_code)
            self.name = name_of(spec)
            self._wants_messages = True
            self._function = lambda prompts, completions: model(
                [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
            )
        elif ":" in spec:
            self._function = load_object(spec, "reward")
        else:
            message = f"there is no reward {spec!r}; the built-in ones are {', '.join(BUILT_IN)}"
            raise refuse(
                "config", message, did_you_mean(spec, BUILT_IN, "name a reward model's run, or file.py:function")
            )

    def __call__(self, rows: Sequence[Row], texts: Sequence[str], ids: Sequence[list[int]], **extra: Any) -> Scores:
        """Scores completions. A reward that fails on text gets messages, which trl hands over for some data."""
        if self.spec in READ_FINAL_ANSWER and self._tokenizer:
            # Some chat templates open the model's thought themselves, and one that is cut off then shows no mark.
            openings = [open_thought(self._tokenizer.decode(row.prompt_ids[-PROMPT_END_TOKENS:])) for row in rows]
            texts = [opening + text for opening, text in zip(openings, texts, strict=True)]
        call = partial(self._call, rows, texts, {**extra, "completion_ids": list(ids)})
        try:
            try:
                scores = call(as_messages=self._wants_messages)
            except (TypeError, AttributeError, IndexError) as on_text:
                if self._wants_messages:
                    raise
                try:
                    scores = call(as_messages=True)
                except Exception:
                    raise on_text from None
                self._wants_messages = True
        except Exception as problem:
            raise RewardError(f"the reward {self.spec} raised {type(problem).__name__}: {problem}") from problem
        return self._checked(scores, len(rows))

    def _call(self, rows: Sequence[Row], texts: Sequence[str], extra: dict[str, Any], as_messages: bool) -> Any:
        columns = {name: [row.columns.get(name) for row in rows] for row in rows for name in row.columns}
        references = {"reference": [row.reference for row in rows]}
        prompts = [row.messages if as_messages or not row.messages else row.messages[-1]["content"] for row in rows]
        arguments: dict[str, Any] = {
            **(references if self.spec in BUILT_IN else references | columns),
            "trainer_state": TrainerState(),
            "log_extra": lambda *_: None,
            "log_metric": lambda *_: None,
            **extra,
            "prompts": prompts,
            "completions": [[{"role": "assistant", "content": text}] if as_messages else text for text in texts],
        }
        parameters = inspect.signature(self._function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        scores = self._function(**arguments)
        return asyncio.run(scores) if inspect.iscoroutine(scores) else scores

    def _checked(self, scores: Any, count: int) -> Scores:
        try:
            numbers = [None if score is None else float(score + 0) for score in scores]
        except (TypeError, ValueError):
            raise RewardError(f"the reward {self.spec} returned {scores!r:.80}, not a list of numbers") from None
        if len(numbers) != count:
            raise RewardError(f"the reward {self.spec} returned {len(numbers)} values for {count} completions")
        if any(number is not None and not math.isfinite(number) for number in numbers):
            raise RewardError(f"the reward {self.spec} returned NaN or an infinity")
        return numbers


def load_rewards(config: Config, tokenizer: Any) -> list[Reward]:
    rewards = [Reward(spec, config, tokenizer) for spec in config.workload.rewards]
    for place, reward in enumerate(rewards):
        if any(other.name == reward.name for other in rewards[:place]):
            reward.name += f"_{place + 1}"
    return rewards


def weighted_totals(config: Config, scores: Sequence[Sequence[float | None]]) -> list[float]:
    """One total for each completion, from one list of scores for each reward."""
    weights = config.grpo.reward_weights or [1.0] * len(scores)
    return [sum(w * (score or 0) for w, score in zip(weights, each, strict=True)) for each in zip(*scores, strict=True)]


def try_rewards(config: Config, examples: Examples) -> list[Finding]:
    """Tries each of the user's rewards on a few rows, with a right, a wrong and an empty completion."""
    rows = [examples.row(number) for number in range(min(TRIAL_ROWS, len(examples))) for _ in range(3)]
    texts = [text for row in rows[::3] for text in (row.reference or "42", "I do not know.", "")]
    findings: list[Finding] = []

    def trial(spec: str) -> None:
        try:
            Reward(spec, config)(rows, texts, [row.prompt_ids[:8] for row in rows])
        except Refusal as refusal:
            findings.extend(refusal.findings)
        except RewardError as problem:
            columns = ", ".join(rows[0].columns)
            fix = f"take `completions` and any of the columns ({columns}), and return one number for each completion"
            findings.append(error("reward", str(problem), fix))

    for spec in config.grpo.rewards:
        if spec in BUILT_IN:
            continue
        if names_a_model(spec):  # Loading it is no part of the time that it may take.
            try:
                load_reward_model(spec, config.model.trust_remote_code)
            except Refusal as refusal:
                findings.extend(refusal.findings)
                continue
        thread = threading.Thread(target=trial, args=(spec,), daemon=True)
        thread.start()
        thread.join(config.grpo.reward_seconds)
        if thread.is_alive():
            message = f"the reward {spec} hangs: it gave no answer in {config.grpo.reward_seconds:g} s"
            findings.append(error("reward", message, "give it a time limit of its own, or raise grpo.reward_seconds"))
    return findings
