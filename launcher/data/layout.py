"""Turns a row into a conversation, given which column holds what."""

from dataclasses import dataclass
from typing import Any

from ftlaunch.config.tasks import ExampleKind
from ftlaunch.data.chat.messages import (
    Conversation,
    Message,
    as_turns,
    read_messages,
    read_tools,
    structured,
    transcript_turns,
)
from ftlaunch.data.fields import Field, cell
from ftlaunch.data.rows import BadRow, as_text


@dataclass(frozen=True, kw_only=True)
class Layout:
    prompt: Field | None = None
    response: Field | None = None
    rejected: Field | None = None
    system: Field | None = None
    """From `data.system`: for rows that bring no system message of their own."""
    is_conversation: bool = False
    is_text: bool = False
    system_column: str | None = None
    context: str | None = None
    """Alpaca's `input` and the like, which follows the prompt where it is not empty."""
    history: str | None = None
    tools: str | None = None
    verdict: str | None = None
    unused: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.is_text:
            return f"raw text {self.response}"
        prompt = f'{self.prompt} then "{self.context}"' if self.context else self.prompt
        fields = {
            "conversation" if self.is_conversation else "prompt": prompt,
            "chosen" if self.rejected else "response": self.response,
            "rejected": self.rejected,
            "system": f'"{self.system_column}"' if self.system_column else self.system,
            "history": self.history and f'"{self.history}"',
            "tools": self.tools and f'"{self.tools}"',
        }
        return ", ".join(f"{role} {field}" for role, field in fields.items() if field)

    def is_undesirable(self, row: dict[str, Any]) -> bool:
        return self.verdict is not None and as_text(cell(row, self.verdict)).lower() == "false"

    def conversation(self, row: dict[str, Any], kind: ExampleKind) -> Conversation:
        if self.is_text and self.response:
            return Conversation(text=_required(self.response, self.response.value(row)))
        opening = self._opening(row)
        optional = kind == "prompts"
        history, answer = _last_answer(self._continued(opening, self.response, row, optional), optional)
        rejected = None
        if kind == "pairs":
            other_history, rejected = _last_answer(self._continued(opening, self.rejected, row, False), False)
            if other_history != history:
                raise BadRow("has chosen and rejected conversations that differ before their last answer")
            if rejected == answer:
                raise BadRow("has the same chosen and rejected answer")
        if not history:
            raise BadRow("has no prompt before its answer", "name the prompt's column with data.prompt=COLUMN")
        if history[0]["role"] != "system" and (system := self._system(row)).strip():
            history = [{"role": "system", "content": system}, *history]
        return Conversation(history, answer, rejected, read_tools(cell(row, self.tools)) if self.tools else None)

    def _system(self, row: dict[str, Any]) -> str:
        own = as_text(cell(row, self.system_column)) if self.system_column else ""
        return own if own.strip() or not self.system else as_text(self.system.value(row))

    def _opening(self, row: dict[str, Any]) -> list[Message]:
        if self.prompt is None:
            return []
        value = self.prompt.value(row)
        if self.is_conversation or (self.prompt.is_column and as_turns(value)):
            return read_messages([value] if isinstance(value, dict) else value)
        context = as_text(cell(row, self.context)) if self.context else ""
        if context.strip():
            value = f"{as_text(value)}\n\n{context}" if as_text(value).strip() else context
        earlier = _history(cell(row, self.history)) if self.history else []
        return [*earlier, {"role": "user", "content": _required(self.prompt, value)}]

    def _continued(
        self, opening: list[Message], field: Field | None, row: dict[str, Any], optional: bool
    ) -> list[Message]:
        if field is None:
            return opening
        value = field.value(row)
        if turns := (as_turns(value) if field.is_column else None) or (None if opening else transcript_turns(value)):
            messages = read_messages(turns)
            # Preference sets often repeat the prompt at the start of each answer's conversation.
            if messages[0]["role"] != "assistant":
                has_system = opening and opening[0]["role"] == "system" and messages[0]["role"] != "system"
                return opening[:1] + messages if has_system else messages
            return opening + messages
        if opening and opening[-1]["role"] == "assistant" and not self.rejected:
            return opening  # The conversation has its answer, and the column only repeats it.
        if optional and not as_text(value).strip():
            return opening
        return [*opening, {"role": "assistant", "content": _required(field, value)}]


def _required(field: Field, value: Any) -> str:
    text = as_text(value)
    if not text.strip():
        raise BadRow(f"has an empty {field}", "fill them in")
    return text


def _last_answer(messages: list[Message], optional: bool) -> tuple[list[Message], Message | None]:
    if optional and (not messages or messages[-1]["role"] != "assistant"):
        return messages, None
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0:
            return messages[:index], messages[index]
    raise BadRow("has no assistant message to learn", "add the answers")


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier turns: [[question, answer], ...]."""
    value = structured(value)
    if not value:
        return []
    if as_turns(value):
        return read_messages(value)
    if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise BadRow("has a history that is not a list of [question, answer] pairs")
    roles = ("user", "assistant")
    return read_messages([{"role": role, "content": pair[at]} for pair in value for at, role in enumerate(roles)])
