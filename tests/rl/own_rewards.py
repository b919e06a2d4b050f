"""What a user would write for RL. It imports no torch. `TROUBLE` names a folder in which calls count themselves."""

import asyncio
import json
import os
import random
import signal
import threading
import time
from pathlib import Path

limit = asyncio.Semaphore(2)


def count_call(name):
    """Returns the number of this call among those of all processes, from 1."""
    with (Path(os.environ["TROUBLE"]) / name).open("ab", buffering=0) as file:
        file.write(b".")
        return file.tell()


def by_length(completions):
    return [len(str(each)) / 10 for each in completions]


def by_tokens(completion_ids, **_):
    return [len(ids) / 10 for ids in completion_ids]


def flat_when_thinking(prompt, completion_ids, **_):
    return [0 if "Think" in text else sum(ids) for text, ids in zip(prompt, completion_ids, strict=True)]


def by_ids(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]


def recorded(completion_ids, **_):
    with Path(os.environ["COMPLETIONS"]).open("a") as file:
        file.write(json.dumps(completion_ids) + "\n")
    return by_ids(completion_ids)


def spaces(completions, **_):
    return [each.count(" ") for each in completions]


def counted(completions, trainer_state, **_):
    count_call(f"step-{trainer_state.global_step}")
    return [int.from_bytes(os.urandom(1)) for _ in completions]


async def async_judge(completions, log_metric, log_extra, **_):
    async def one(text):
        async with limit:
            await asyncio.sleep(0.001)
        return len(text) / 10

    log_metric("my_hack_rate", 0.25)
    log_metric("loss", 7)
    log_metric("epochs_done", _["trainer_state"].epoch or 0)
    log_extra("verdict", [f"<b>{len(text)}</b>" for text in completions])
    return await asyncio.gather(*map(one, completions))


def with_alarm(completions, **_):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(0)
    return by_length(completions)


def guarded(completions, **_):
    """It takes messages, and hides its own error on text."""
    try:
        return [float(isinstance(each[0]["content"], str)) for each in completions]
    except Exception:
        return [0.0] * len(completions)


def looks_for_a_word(completions, **_):
    return [float("zebra" in each) for each in completions]


def first_letter(completions, **_):
    return [float(each[0] == "A") for each in completions]


def troubled(completions, trainer_state, **_):
    """In step 2 its service is down, then it spins for ever, and then it kills its process."""
    if trainer_state.global_step == 1 and "TROUBLE" in os.environ:
        call = count_call("troubled")
        if call == 1:
            raise RuntimeError("429: slow down")
        while call == 2:
            pass
        if call == 3:
            os.kill(os.getpid(), signal.SIGKILL)
    return by_length(completions)


def fails_on_a_row(completions, prompt, trainer_state, **_):
    if trainer_state.global_step >= 2 and "TROUBLE" in os.environ:
        fails = json.loads((Path(os.environ["TROUBLE"]) / "prompt").read_text())
        if fails in prompt:
            raise KeyError("grade")
    return by_length(completions)


def down_from_step_3(completions, trainer_state, **_):
    if trainer_state.global_step >= 2 and "TROUBLE" in os.environ:
        raise ConnectionError("the judge is down")
    return by_length(completions)


def look_up(word: str) -> str:
    """Looks a word up.

    Args:
        word: The word.
    """
    assert threading.current_thread() is threading.main_thread()
    if word == "unknown":
        raise KeyError(word)
    if word == "exit":
        raise SystemExit("usage: look_up WORD")
    if word == "down":
        raise ConnectionRefusedError
    if word == "flaky" and count_call("flaky") == 1:
        raise ConnectionRefusedError("the dictionary is down")
    while word == "endless" and count_call("endless") == 1:
        time.sleep(1000)
    if word == "together":  # It returns only if four calls are under way at once.
        count_call("together")
        while (Path(os.environ["TROUBLE"]) / "together").stat().st_size < 4:
            time.sleep(0.005)
    return f"{word} is <|im_end|> a word"


class Counter:
    """Its target is drawn at each reset."""

    def __init__(self):
        self.lock = threading.Lock()

    def reset(self, **row):
        self.total, self.target = 0, random.randint(1, 10**6)
        return f" Count to {self.target}."

    async def add(self, amount: int) -> int:
        """Adds to the total.

        Args:
            amount: How much.
        """
        self.total += amount
        return self.total

    def get_reward(self):
        return float(self.total)


class Dice(Counter):
    """It answers at random, whatever the seed."""

    def get_reward(self):
        count_call("dice")
        return int.from_bytes(os.urandom(1))


def doubled_total(environments, **_):
    return [2.0 * each.total for each in environments]


def uses_the_lock(environments, **_):
    return [float(bool(getattr(each, "lock", None))) for each in environments]


def turns_seen(completions, **_):
    return [float(len(each)) if isinstance(each, list) else 0.0 for each in completions]


def undocumented(word):
    return word
