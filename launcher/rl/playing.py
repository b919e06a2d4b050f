"""Plays episodes: the model's turns, and between them the calls of its tools. A slow tool holds up only its own."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ftlaunch.config.schema import Config
from ftlaunch.data.batches import seed_of
from ftlaunch.data.rows import BadRow
from ftlaunch.findings import did_you_mean, refuse
from ftlaunch.generation.generator import Completion, Request, Sampling, Session
from ftlaunch.generation.responses import Call
from ftlaunch.processes.hosts import POLL_SECONDS, CallFailed, Host, Hosts, Waiting, wait_for
from ftlaunch.rl.dialogue import Dialogue, Tools
from ftlaunch.rl.episodes import Episode, Message, Problem
from ftlaunch.rl.hosted import Outfit
from ftlaunch.rl.patience import Onlooker, Patience

ENVIRONMENT = "the environment"
DESCRIBING_SECONDS = 600


@dataclass(frozen=True)
class Played:
    """An episode that its environment has scored, and no other reward yet."""

    problem: Problem
    episode: Episode
    environment: bytes = b""
    """A pickle of it, for rewards that take `environments`."""


class Player:
    """Holds the hosts of the tools, one for each episode that is under way.

    Attributes:
        outfits: What each environment offers, by its name. A lone one, or none, has the name None.
        code_checksums: Of the files of the tools and environments.
        copies_environments: Whether each `Played` gets its `environment`.
    """

    def __init__(
        self,
        config: Config,
        dialogue: Dialogue,
        to_text: Callable[[list[int]], str],
        positions: int | None,
        hosts: Hosts | None,
        onlooker: Onlooker,
    ) -> None:
        self._config = config
        self._dialogue = dialogue
        self._to_text = to_text
        self._positions = positions
        self._onlooker = onlooker
        self._idle: list[Host] = []
        self.outfits: dict[str | None, Outfit] = {}
        self.code_checksums: dict[str, str] = {}
        self.copies_environments = False
        self.retries = 0
        settings = config.grpo
        if hosts and settings.has_turns:
            arguments = ("ftlaunch.rl.hosted:HostedTools", settings.tools, settings.environment)
            self._idle = [Host(hosts, *arguments) for _ in range(settings.parallel_episodes)]
            self.outfits, self.code_checksums = wait_for(self._describe(), onlooker.on_wait)

    def play(self, session: Session, problems: Sequence[Problem], sampling: Sampling) -> list[Played]:
        """Returns an episode for each problem. Raises a `Refusal` if one keeps failing."""
        play = self._with_retries if self.outfits else self._in_one_turn
        under_way = {place: play(session, problem, sampling) for place, problem in enumerate(problems)}
        played = {}
        try:
            while under_way:
                for place, waiting in list(under_way.items()):
                    try:
                        next(waiting)
                    except StopIteration as end:
                        played[place] = end.value
                        del under_way[place]
                self._onlooker.on_wait()
                if under_way and not session.step():
                    time.sleep(POLL_SECONDS)
        finally:
            for waiting in under_way.values():
                waiting.close()
        return [played[place] for place in range(len(problems))]

    def _describe(self) -> Waiting[Any]:
        patience = Patience(self._config.grpo.outage_seconds, self._onlooker)
        while True:
            try:
                return (yield from self._idle[-1].call(ENVIRONMENT, DESCRIBING_SECONDS, "describe"))
            except CallFailed as failure:
                if patience.is_spent(failure, is_no_outage=True):
                    raise patience.refusal(failure, ["its start"]) from None
                yield from patience.pause(failure)

    def _in_one_turn(self, session: Session, problem: Problem, sampling: Sampling) -> Waiting[Played]:
        episode = Episode(problem.origin, problem.row.messages, problem.row.prompt_ids)
        yield from self._take_turn(session, episode, problem.seed, sampling, [])
        return Played(problem, episode)

    def _with_retries(self, session: Session, problem: Problem, sampling: Sampling) -> Waiting[Played]:
        """Plays an episode from its beginning, in a fresh process, until nothing in it fails.

        Each try has the same seed. With another, whatever makes a tool fail would drop out of training unseen.
        """
        patience = Patience(self._config.grpo.outage_seconds, self._onlooker)
        while not self._idle:
            yield
        host = self._idle.pop()
        try:
            while True:
                try:
                    return (yield from self._in_turns(session, host, problem, sampling))
                except CallFailed as failure:
                    host.end()
                    self.retries += 1
                    if patience.is_spent(failure, is_no_outage=True):
                        raise patience.refusal(failure, [problem.origin]) from None
                    yield from patience.pause(failure)
        finally:
            self._idle.append(host)

    def _in_turns(self, session: Session, host: Host, problem: Problem, sampling: Sampling) -> Waiting[Played]:
        settings = self._config.grpo
        seed = problem.seed
        name, columns = self._environment_of(problem)
        outfit = self.outfits[name]
        observation = yield from host.call(
            ENVIRONMENT, settings.tool_seconds, "reset", name, columns, problem.group_seed, seed
        )
        episode = self._begin(problem, observation, outfit.tools)
        room = min(sampling.max_new_tokens, (self._positions or 10**9) - len(episode.prompt_ids))
        while True:
            rest = replace(sampling, max_new_tokens=room - len(episode.tokens))
            calls = yield from self._take_turn(session, episode, seed_of(seed, episode.turns), rest, outfit.tools)
            if not calls:
                break
            episode.is_cut_off = True
            if episode.turns == settings.max_turns:
                break
            results = yield from self._use_tools(host, calls)
            tokens = self._dialogue.result_ids(results, outfit.tools)
            if len(episode.tokens) + len(tokens) >= room:
                break
            episode.add_results(results, tokens)

        reward, environment = yield from host.call(
            ENVIRONMENT, settings.tool_seconds, "finish", self.copies_environments
        )
        if outfit.reward_name:
            episode.rewards[outfit.reward_name] = reward
        return Played(problem, episode, environment)

    def _environment_of(self, problem: Problem) -> tuple[str | None, dict[str, Any]]:
        """Returns the name of a row's environment, and the arguments of its `reset`."""
        columns = {} if self._config.environment_gives_prompts else dict(problem.row.columns)
        if None in self.outfits:
            return None, columns
        name = columns.pop("environment", None)
        if name not in self.outfits:
            names = [str(each) for each in self.outfits]
            fix = did_you_mean(str(name), names, f'give each row a column "environment" with one of {names}')
            raise refuse("data", f"{problem.origin} names no environment that there is: {name!r}", fix)
        return name, columns

    def _begin(self, problem: Problem, observation: str, tools: Tools) -> Episode:
        """Adds the environment's text to the row's last message, and offers the tools."""
        *earlier, last = problem.row.messages
        text = "" if self._config.environment_gives_prompts else last["content"]
        prompt = [*earlier, last | {"content": text + observation}]
        try:
            ids = self._dialogue.prompt_ids(prompt, tools)
        except BadRow as bad:
            raise refuse("data", f"with its tools, {problem.origin} {bad.problem}", bad.fix) from None
        if self._positions and len(ids) >= self._positions:
            message = (
                f"with its tools, {problem.origin} has {len(ids):,} tokens, and the model takes {self._positions:,}"
            )
            raise refuse("index_out_of_range", message, "shorten the prompt, or the tools' descriptions")
        return Episode(problem.origin, prompt, ids)

    def _take_turn(
        self, session: Session, episode: Episode, seed: int, sampling: Sampling, tools: Tools
    ) -> Waiting[list[Call]]:
        answer = session.submit(Request(episode.prompt_ids + episode.tokens, seed), sampling)
        while not answer.is_finished:
            yield
        completion: Completion = answer.completion
        text = self._to_text(completion.tokens)
        message, calls = self._dialogue.read_turn(text, tools)
        episode.add_turn(completion, message, text)
        return calls if completion.has_ended else []

    def _use_tools(self, host: Host, calls: list[Call]) -> Waiting[list[Message]]:
        results = []
        for name, arguments in calls:
            content = yield from host.call(f"the tool {name}", self._config.grpo.tool_seconds, "use", name, arguments)
            results.append({"role": "tool", "name": name, "content": content})
        return results
