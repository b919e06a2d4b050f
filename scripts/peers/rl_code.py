"""The environment and the reward of the RL gauntlet, the same for each tool. `GAUNTLET` names the trial's folder.

A fault is a file there, and happens once.
"""

import json
import os
import signal
import time
import urllib.request
from pathlib import Path
from typing import Any

AT_STEP = 4


def _folder() -> Path:
    return Path(os.environ["GAUNTLET"])


def _happens(fault: str) -> bool:
    try:
        (_folder() / fault).unlink()
    except FileNotFoundError:
        return False
    return True


class Desk:
    def reset(self, **_row: Any) -> None:
        self.luck = int.from_bytes(os.urandom(2)) * (_folder() / "random").exists()

    def look_up(self, order: int) -> str:
        """Gives the status of an order.

        Args:
            order: Its number.
        """
        if _happens("hang"):
            time.sleep(3600)
        return f"shelf {order % 7 + self.luck}"


def judged(completions: list[Any], trainer_state: Any, **_: Any) -> list[float]:
    """Asks the judge, and notes in `scored.jsonl` what each step was given."""
    step = trainer_state.global_step + 1
    if step == AT_STEP and _happens("death"):
        os.kill(os.getpid(), signal.SIGKILL)
    texts = json.dumps([json.dumps(each, sort_keys=True) for each in completions]).encode()
    with urllib.request.urlopen((_folder() / "judge").read_text(), texts) as response:
        rewards: list[float] = json.load(response)
    with (_folder() / "scored.jsonl").open("a") as file:
        file.write(json.dumps([step, rewards]) + "\n")
    time.sleep(0.2)  # So that a fault from outside meets the step that it is meant for.
    return rewards
