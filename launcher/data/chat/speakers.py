"""`data.message_keys` and `data.roles`: a conversation's own words for its keys and its speakers."""

from dataclasses import dataclass, field
from typing import Any

from ftlaunch.data.chat.keys import first_of
from ftlaunch.data.rows import structured

_TOOL_KEYS = ("tool_calls", "tool_call_id", "name")


@dataclass(frozen=True)
class Speakers:
    keys: dict[str, str] = field(default_factory=dict)
    """The data's key for each of ours. If there are any, a message's other keys are not read, but for a tool's."""
    roles: dict[str, str] = field(default_factory=dict)
    """Our role for each of the data's, or `none` for messages that are left out."""

    def renamed(self, cell: Any) -> Any:
        """Returns a cell's messages in our words. Any other cell is returned as it is."""
        if not (self.keys or self.roles):
            return cell
        value = structured(cell)
        turns = value if isinstance(value, list) else [value]
        speaker = self.keys.get("role", "role")
        if not turns or not all(isinstance(turn, dict) and speaker in turn for turn in turns):
            return cell
        return [turn for turn in map(self._message, turns) if turn["role"] != "none"]

    def _message(self, turn: dict[str, Any]) -> dict[str, Any]:
        if self.keys:
            present = {key: value for key, value in turn.items() if value is not None}
            keys = {key: key for key in ("role", "content", *_TOOL_KEYS)} | self.keys
            turn = {ours: first_of(present, theirs.split("|")) for ours, theirs in keys.items()}
        return turn | {"role": self.roles.get(str(turn["role"]), turn["role"])}
