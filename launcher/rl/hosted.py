"""One episode's tools and environment at a time, in their host process, with trl's conventions."""

import copy
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import cloudpickle

from ftlaunch.common.user_code import code_checksums, load_seeded, seed_generators
from ftlaunch.findings import refuse
from ftlaunch.processes.hosting import begin

UNREACHABLE = re.compile(r"Connect|RateLimit|APITimeout|TransportError|ReadTimeout|ServiceUnavailable|gaierror")
"""In the names of the errors with which clients say that a service is down."""


@dataclass(frozen=True)
class Outfit:
    """What an environment offers the model."""

    tools: list[dict[str, Any]]
    """The JSON schemas of its methods, after those of `grpo.tools`."""
    reward_name: str | None
    """Its class's name, if it has `get_reward`."""


class HostedTools:
    """An environment is made once, and reset for each episode."""

    def __init__(self, tools: list[str], environment: str | None) -> None:
        self._references = [*tools, *filter(None, [environment])]
        self._standalone = [load_seeded(each, "tool") for each in tools]
        factories = load_seeded(environment, "environment") if environment else None
        self._factories: dict[str | None, Any] = factories if isinstance(factories, dict) else {None: factories}
        self._instances: dict[str | None, Any] = {}
        self._current: Any = None

    def describe(self) -> tuple[dict[str | None, Outfit], dict[str, str]]:
        """Returns each environment's outfit by its name, and the checksums of the files."""
        outfits = {}
        for name in self._factories:
            self._choose(name)
            reward_name = type(self._current).__name__ if hasattr(self._current, "get_reward") else None
            outfits[name] = Outfit(list(map(_schema, self._tools().values())), reward_name)
        return outfits, code_checksums(self._references)

    def reset(self, name: str | None, columns: dict[str, Any], group_seed: int, seed: int) -> str:
        """Begins an episode, and returns the text that is added to its prompt.

        All episodes of a group draw the same numbers here, so that they are compared on the same problem.
        """
        self._choose(name)
        seed_generators(group_seed)
        observation = None if self._current is None else begin(self._current.reset(**columns)).result()
        seed_generators(seed)
        if not isinstance(observation, str | None):
            raise TypeError(f"reset must return text or None, and returned {observation!r:.80}")
        return observation or ""

    def use(self, name: str, arguments: dict[str, Any]) -> str:
        """Returns what the model is told. That includes the tool's error, unless the error is an outage."""
        try:
            if name not in self._tools():
                raise ValueError(f"Tool {name} not found.")
            result = begin(self._tools()[name](**arguments)).result()
        except (Exception, SystemExit) as problem:  # argparse exits on a wrong argument.
            if _is_outage(problem):
                raise
            result = {"error": str(problem)}  # as in trl
        if isinstance(result, list) and result and all(_is_text_block(each) for each in result):
            result = "".join(each["text"] for each in result)
        return str(result).encode(errors="replace").decode()

    def finish(self, wants_copy: bool) -> tuple[float | None, bytes]:
        """Returns the environment's own reward, and if wanted a copy of it for the other rewards."""
        reward = begin(self._current.get_reward()).result() if hasattr(self._current, "get_reward") else None
        if reward is not None and not abs(float(reward)) < float("inf"):
            raise ValueError("get_reward returned NaN or an infinity")
        return None if reward is None else float(reward), _pickled(self._current) if wants_copy else b""

    def _choose(self, name: str | None) -> None:
        if name not in self._instances:
            factory = self._factories[name]
            self._instances[name] = factory and factory()
            if factory and not hasattr(self._instances[name], "reset"):
                raise refuse("config", "the environment has no method `reset`", "add `def reset(self, **row)`")
        self._current = self._instances[name]

    def _tools(self) -> dict[str, Callable[..., Any]]:
        members = inspect.getmembers(type(self._current), inspect.isfunction)
        names = [name for name, _ in members if name not in ("reset", "get_reward") and not name.startswith("_")]
        return {tool.__name__: tool for tool in (*self._standalone, *(getattr(self._current, each) for each in names))}


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        schema: dict[str, Any] = get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException) as problem:
        fix = "give it type hints, and a docstring that describes each argument under `Args:`"
        raise refuse("config", f"the tool {tool.__name__} cannot be described to the model: {problem}", fix) from None
    return schema


def _is_text_block(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text" and isinstance(value.get("text"), str)


def _is_outage(problem: BaseException) -> bool:
    """Says whether a service could not be reached, is overloaded, or has failed by itself."""
    answer = getattr(problem, "response", problem)
    status = getattr(answer, "status_code", None) or getattr(answer, "status", None)
    if isinstance(status, int):
        return status == 429 or status >= 500
    cause = getattr(problem, "reason", None)  # urllib wraps the socket's error.
    kinds = [*type(problem).__mro__, *type(cause).__mro__]
    return any(UNREACHABLE.search(kind.__name__) for kind in kinds)


class _LeftBehind:
    """Stands for an attribute that cannot leave its process, such as a connection. Any use of it says so."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        message = f"a reward uses the environment's {self._name}, which cannot be copied out of the episode's process"
        raise refuse("reward", message, "compute that reward in the environment's method `get_reward`")

    def __reduce__(self) -> tuple[Any, ...]:
        return _LeftBehind, (self._name,)

    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = __str__ = _refuse


def _pickled(environment: Any) -> bytes:
    """Pickles an environment, with a stand-in for each attribute that cannot be pickled."""
    if not hasattr(environment, "__dict__"):
        return bytes(cloudpickle.dumps(environment))
    duplicate = copy.copy(environment)
    for name, value in vars(environment).items():
        try:
            cloudpickle.dumps(value)
        except Exception:  # Each class raises what it likes.
            vars(duplicate)[name] = _LeftBehind(name)
    return bytes(cloudpickle.dumps(duplicate))
