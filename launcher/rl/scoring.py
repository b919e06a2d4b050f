"""Scores episodes with the run's rewards: the built-in ones, reward models, and the user's own functions."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from ftlaunch.config.schema import Config
from ftlaunch.data.final_answer import open_thought
from ftlaunch.findings import did_you_mean, refuse
from ftlaunch.processes.hosts import CallFailed, Host, Hosts, Waiting, wait_for
from ftlaunch.rewards.built_in import BUILT_IN, READ_FINAL_ANSWER
from ftlaunch.rewards.hosted import Scored
from ftlaunch.rewards.reward_model import RewardModel, load_reward_model, model_checksums, name_of, names_a_model
from ftlaunch.rl.patience import Onlooker, Patience
from ftlaunch.rl.playing import Played

PROMPT_END_TOKENS = 16
COMPLETIONS_PER_LIMIT = 8
"""`grpo.reward_seconds` is for so many."""
LOADING_SECONDS = 600


def is_function(spec: str) -> bool:
    """Says whether a reward is the user's own code."""
    return ":" in spec and not names_a_model(spec)


def reward_names(specs: Sequence[str]) -> list[str]:
    """Returns the names under which these rewards are logged."""
    names: list[str] = []
    for number, spec in enumerate(specs, 1):
        name = name_of(spec) if names_a_model(spec) else spec.rpartition(":")[2]
        names.append(f"{name}_{number}" if name in names else name)
    return names


class Rewards:
    """Calls the user's functions in a host, and the other rewards in this process.

    Attributes:
        takes_messages: For each of the user's functions, whether it gets messages, and not text.
        code_checksums: Of the functions' files and the reward models' weights.
        wants_environments: Whether any function may ask for `environments`.
    """

    def __init__(
        self,
        config: Config,
        decode: Callable[[list[int]], str],
        takes_messages: Mapping[str, bool],
        hosts: Hosts | None,
        onlooker: Onlooker,
    ) -> None:
        self._config = config
        self._decode = decode
        self._onlooker = onlooker
        self._host = hosts and Host(hosts, "ftlaunch.rewards.hosted:HostedRewards")
        self._worked_on: list[Played] = []
        """One episode that every function has scored. Whether they still do tells an outage from a bug."""
        self.takes_messages = dict(takes_messages)
        self.code_checksums = model_checksums(config.grpo.rewards)
        self.wants_environments = False
        self.retries = 0

    def load(self, spec: str) -> None:
        """Loads one reward, or refuses it."""
        if is_function(spec):
            try:
                checksums, wants_environments = self._ask(spec, "load", spec)
            except CallFailed as failure:
                raise refuse("reward", f"{failure}, as it was imported", "make its file import without that") from None
            self.code_checksums |= checksums
            self.wants_environments |= wants_environments and bool(self._config.grpo.environment)
        elif spec not in BUILT_IN and names_a_model(spec):
            self._reward_model(spec)
        elif spec not in BUILT_IN:
            message = f"there is no reward {spec!r}; the built-in ones are {', '.join(BUILT_IN)}"
            raise refuse("config", message, did_you_mean(spec, BUILT_IN, "name a reward model, or file.py:function"))

    def score(self, played: Sequence[Played], state: Any, seed: int) -> dict[str, list[float]]:
        """Fills in each episode's rewards, and returns what they gave `log_metric`. Raises a `Refusal` if one fails.

        `state` is what rewards get as `trainer_state`.
        """
        specs = self._config.grpo.rewards
        found = wait_for(
            self._with_retries(list(filter(is_function, specs)), played, state, seed), self._onlooker.on_wait
        )
        metrics = defaultdict[str, list[float]](list)
        for spec, name in zip(specs, reward_names(specs), strict=True):
            scored = found.get(spec) or Scored([self._score_here(spec, each) for each in played])
            for place, each in enumerate(played):
                each.episode.rewards[name] = scored.scores[place]
                each.episode.extras |= {key: values[place] for key, values in scored.extras.items() if values[place:]}
            for key, values in scored.metrics.items():
                metrics[key] += values
        return metrics

    def try_once(self, spec: str, played: Sequence[Played], state: Any, as_messages: bool) -> Scored | CallFailed:
        """Calls one function in this form, with arguments that note if it expects the other."""
        arguments = {spec: self._arguments(played, state, as_messages)}
        return wait_for(self._call(arguments, seed=0, is_trial=True), self._onlooker.on_wait)[spec]

    def gpu_gib(self) -> float:
        """Returns what the functions' process has taken on a GPU."""
        return float(self._ask("", "gpu_gib")) if any(map(is_function, self._config.grpo.rewards)) else 0.0

    def _ask(self, spec: str, method: str, *arguments: Any) -> Any:
        assert self._host
        waiting = self._host.call(f"the reward {spec}", LOADING_SECONDS, method, *arguments)
        return wait_for(waiting, self._onlooker.on_wait)

    def _reward_model(self, spec: str) -> RewardModel:
        config = self._config
        return load_reward_model(spec, config.model.trust_remote_code, on_cpu=config.hardware.device == "cpu")

    def _score_here(self, spec: str, played: Played) -> float:
        episode = played.episode
        self._onlooker.on_wait()
        if spec not in BUILT_IN:
            model = self._reward_model(spec)
            return model(episode.prompt + episode.messages, episode.origin)
        text = episode.text
        if spec in READ_FINAL_ANSWER:
            # Some chat templates open the model's thought themselves, and one that is cut off then shows no mark.
            text = open_thought(self._decode(episode.prompt_ids[-PROMPT_END_TOKENS:])) + text
        return BUILT_IN[spec](text, played.problem.row.reference or "", self._config.grpo)

    def _with_retries(
        self, specs: list[str], played: Sequence[Played], state: Any, seed: int
    ) -> Waiting[dict[str, Scored]]:
        """Calls each function until it has scored all episodes."""
        patience = Patience(self._config.grpo.outage_seconds, self._onlooker)
        scored: dict[str, Scored] = {}
        while missing := [spec for spec in specs if spec not in scored]:
            results = yield from self._call_on(missing, played, state, seed)
            scored |= {spec: result for spec, result in results.items() if isinstance(result, Scored)}
            failures = {spec: result for spec, result in results.items() if isinstance(result, CallFailed)}
            if not failures:
                continue
            spec, failure = next(iter(failures.items()))
            self.retries += 1
            is_no_outage = failure.failed.may_be_bug and (yield from self._works_on(spec, self._worked_on, state))
            if patience.is_spent(failure, is_no_outage):
                raise patience.refusal(failure, (yield from self._rows_to_blame(spec, failure, played, state)))
            if patience.failures > 1 and self._host:
                self._host.end()
            yield from patience.pause(failure)
        self._worked_on = list(played[:1])
        return scored

    def _works_on(self, spec: str, played: Sequence[Played], state: Any) -> Waiting[bool]:
        return not played or isinstance((yield from self._call_on([spec], played, state, seed=0))[spec], Scored)

    def _rows_to_blame(
        self, spec: str, failure: CallFailed, played: Sequence[Played], state: Any
    ) -> Waiting[list[str]]:
        """Returns the first row on whose episodes alone a function raises; or else all rows."""
        by_row = {origin: list(group) for origin, group in groupby(played, lambda each: each.problem.origin)}
        for origin, group in by_row.items() if failure.failed.frames or failure.failed.may_be_bug else ():
            if not (yield from self._works_on(spec, group, state)):
                return [origin]
        return list(by_row)

    def _call_on(
        self, specs: list[str], played: Sequence[Played], state: Any, seed: int
    ) -> Waiting[dict[str, Scored | CallFailed]]:
        arguments = {spec: self._arguments(played, state, self.takes_messages.get(spec, False)) for spec in specs}
        return (yield from self._call(arguments, seed, is_trial=False))

    def _call(
        self, arguments: dict[str, dict[str, Any]], seed: int, is_trial: bool
    ) -> Waiting[dict[str, Scored | CallFailed]]:
        """Calls these functions once. Where one takes the process with it, those after it have no result."""
        host = self._host
        assert host
        first = next(iter(arguments))
        count = len(arguments[first]["completions"])
        seconds = self._config.grpo.reward_seconds * max(1, count // COMPLETIONS_PER_LIMIT)
        results: dict[str, Scored | CallFailed] = {}
        try:
            yield from host.call(f"the reward {first}", LOADING_SECONDS, "prepare", arguments, seed, is_trial)
        except CallFailed as failure:
            return {first: failure}
        for spec in arguments:
            try:
                results[spec] = yield from host.call(f"the reward {spec}", seconds, "finish", spec)
            except CallFailed as failure:
                results[spec] = failure
                if not host.is_running:
                    break
        return results

    def _arguments(self, played: Sequence[Played], state: Any, as_messages: bool) -> dict[str, Any]:
        """Returns trl's arguments, each a list with an entry for each episode."""
        rows = [each.problem.row for each in played]
        episodes = [each.episode for each in played]
        names = dict.fromkeys(name for row in rows for name in row.columns)
        arguments: dict[str, Any] = {
            "reference": [row.reference for row in rows],
            **{name: [row.columns.get(name) for row in rows] for name in names},
            "trainer_state": state,
            "prompts": [
                each.prompt if as_messages or not each.prompt else each.prompt[-1]["content"] for each in episodes
            ],
            "completions": [each.messages if as_messages else each.text for each in episodes],
            "completion_ids": [each.tokens for each in episodes],
        }
        if self.wants_environments:
            arguments["environments"] = [each.environment for each in played]
        return arguments
