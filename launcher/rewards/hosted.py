"""Calls users' reward functions with trl's arguments, in their host process. It imports no torch."""

import inspect
import math
import pickle
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ftlaunch.common.user_code import code_checksums, load_seeded, seed_generators
from ftlaunch.processes.hosting import Failed, begin

Scores = list[float | None]
CUDA_CONTEXT_GIB = 0.5


@dataclass
class Scored:
    """What one reward has made of some completions."""

    scores: Scores = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """What it gave `log_metric`."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """What it gave `log_extra`."""
    wants_other_form: bool = False
    """It treated text as messages, or messages as text. That is only looked for in a trial."""

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        plain = (each if isinstance(each, str | int | float | None) else str(each) for each in values)
        self.extras.setdefault(str(column), []).extend(plain)


class HostedRewards:
    """As under trl, plain functions run one after the other on the main thread, and async ones meanwhile."""

    def __init__(self) -> None:
        self._calls: dict[str, tuple[dict[str, Any], Scored]] = {}
        self._functions: dict[str, Any] = {}
        self._begun: dict[str, Future[Any]] = {}

    def load(self, spec: str) -> tuple[dict[str, str], bool]:
        """Returns the checksums of a reward's files, and whether it may ask for `environments`."""
        function = load_seeded(spec, "reward")
        source = ""
        with suppress(OSError, TypeError):
            source = inspect.getsource(sys.modules[function.__module__])
        return code_checksums([spec]), "environments" in source or "environments" in _parameters(function)

    def prepare(self, arguments: dict[str, dict[str, Any]], seed: int, is_trial: bool) -> None:
        """Takes the arguments for each reward, and starts the async ones."""
        self._functions = {spec: load_seeded(spec, "reward") for spec in arguments}
        seed_generators(seed)
        for spec, function in self._functions.items():
            scored = Scored()
            given: dict[str, Any] = arguments[spec] | {"log_metric": scored.log_metric, "log_extra": scored.log_extra}
            if "environments" in given:
                given["environments"] = list(map(pickle.loads, given["environments"]))
            if is_trial:
                given |= {name: [_watched(each, scored) for each in given[name]] for name in ("prompts", "completions")}
            self._calls[spec] = (given, scored)
            if inspect.iscoroutinefunction(function):
                self._begun[spec] = begin(_call(function, given))

    def finish(self, spec: str) -> Scored | Failed:
        given, scored = self._calls.pop(spec)
        scores = (self._begun.pop(spec, None) or begin(_call(self._functions[spec], given))).result()
        try:
            scored.scores = [None if score is None else float(score + 0) for score in scores]
        except (TypeError, ValueError):
            return Failed(f"returned {scores!r:.80}, not a list of numbers", may_be_bug=True)
        if len(scored.scores) != (count := len(given["completions"])):
            return Failed(f"returned {len(scored.scores)} values for {count} completions", may_be_bug=True)
        if any(score is not None and not math.isfinite(score) for score in scored.scores):
            return Failed("returned NaN or an infinity", may_be_bug=True)
        return scored

    def gpu_gib(self) -> float:
        """Returns the most that this process has held on a GPU."""
        torch = sys.modules.get("torch")
        is_in_use = torch and torch.cuda.is_initialized()
        return CUDA_CONTEXT_GIB + torch.cuda.max_memory_reserved() / 2**30 if torch and is_in_use else 0.0


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def _call(function: Any, arguments: dict[str, Any]) -> Any:
    """Calls a function with those of the arguments that it takes."""
    parameters = _parameters(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})


def _watched(value: Any, scored: Scored) -> Any:
    """Returns text or messages that note being treated as the other, also where the reward catches its own error."""

    class Text(str):
        def __getitem__(self, key: Any) -> "Text":
            scored.wants_other_form |= isinstance(key, str)
            return Text(super().__getitem__(key))

        def __iter__(self) -> Iterator["Text"]:
            return map(Text, super().__iter__())

        def __getattr__(self, name: str) -> Any:
            scored.wants_other_form |= name == "get"
            raise AttributeError(f"'str' object has no attribute '{name}'")

        def __reduce__(self) -> tuple[type, tuple[str]]:
            return str, (str(self),)

    class Messages(list[Any]):
        def __contains__(self, item: object) -> bool:
            scored.wants_other_form |= isinstance(item, str)
            return super().__contains__(item)

        def __getattr__(self, name: str) -> Any:
            scored.wants_other_form |= hasattr(str, name)
            raise AttributeError(f"'list' object has no attribute '{name}'")

        def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
            return list, (list(self),)

    return Text(value) if isinstance(value, str) else Messages(value)
