"""An agent's task: tell a customer the status of an order, which only a tool knows.

`python -m ftlaunch.examples.orders` prints conversations that teach a small model the form of a tool call.
"""

import json
import random
from typing import Any

STATUSES = ("packed", "shipped", "delivered", "delayed", "cancelled", "returned")
DEMONSTRATIONS = 96
SHARE_THAT_LOOK = 1 / 3


class OrderDesk:
    """Each episode has one order. The public methods other than `reset` are the model's tools."""

    def reset(self, **_row: Any) -> str:
        self.order = random.randint(100, 999)
        self.status = random.choice(STATUSES)
        return f"Where is order {self.order}?"

    def look_up(self, order: int) -> str:
        """Gives the status of an order.

        Args:
            order: Its number.
        """
        return self.status if order == self.order else "There is no such order."


def right_status(completions: list[list[dict[str, Any]]], environments: list[OrderDesk], **_: Any) -> list[float]:
    """Gives 1 where the last message names the order's status, and no other."""
    return [
        float([status for status in STATUSES if status in messages[-1]["content"]] == [desk.status])
        for messages, desk in zip(completions, environments, strict=True)
    ]


def demonstration(looks_it_up: bool) -> dict[str, Any]:
    """Returns a conversation in which the assistant uses the tool, or just guesses."""
    from transformers.utils import get_json_schema  # The episodes' processes have no need of it.

    desk = OrderDesk()
    messages: list[dict[str, Any]] = [{"role": "user", "content": desk.reset()}]
    if looks_it_up:
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"order": desk.order}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "look_up", "content": desk.status})
    messages.append({"role": "assistant", "content": f"It is {desk.status}."})
    return {"messages": messages, "tools": [get_json_schema(desk.look_up)]}


if __name__ == "__main__":
    random.seed(0)
    for number in range(DEMONSTRATIONS):
        print(json.dumps(demonstration(looks_it_up=number < SHARE_THAT_LOOK * DEMONSTRATIONS)))
