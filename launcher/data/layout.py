"""Turns a row into a conversation, given which column holds what."""

import dataclasses
import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, Literal

from ftlaunch.config.tasks import ExampleKind
from ftlaunch.data.chat.messages import Conversation, Message, as_turns, read_messages, transcript_turns
from ftlaunch.data.chat.parts import content_of, holds_only_text, holds_parts, read_text, read_tools
from ftlaunch.data.chat.speakers import Speakers
from ftlaunch.data.fields import Field, cell
from ftlaunch.data.images.placing import place_images, sources_in, with_tagged_images
from ftlaunch.data.judgements import Winner, margin_of, verdict_of
from ftlaunch.data.premade import from_segments, from_tokens
from ftlaunch.data.rows import BadRow, as_text, structured

_WRITTEN_PARTS = re.compile(r"""\s*\[\s*\{.*["']type["']: ?["']text["']""", re.DOTALL)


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
    prompt_with_context: Field | None = None
    """Takes the place of both, where the context is not empty."""
    history: str | None = None
    tools: str | None = None
    verdict: str | None = None
    winner: Winner | None = None
    """Decides for each row which of `response` and `rejected` is the chosen answer."""
    margin: str | None = None
    images: str | None = None
    reads_image_tags: bool = True
    speakers: Speakers = dataclasses.field(default_factory=Speakers)
    takes_text_as_is: bool = False
    """Two texts without a prompt are no transcripts: what they begin with is the prompt."""
    premade: Literal["tokens", "segments"] | None = None
    """What `response` holds in place of raw text."""
    labels: str | None = None
    attention_mask: str | None = None
    loss_masks: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()

    def with_text_in(self, columns: list[str]) -> "Layout":
        """Returns the same layout, whose answers write these columns as strings where they are JSON."""
        response = self.response and self.response.with_text_in(columns)
        rejected = self.rejected and self.rejected.with_text_in(columns)
        return dataclasses.replace(self, response=response, rejected=rejected)

    def __str__(self) -> str:
        if self.is_text:
            return f"{self.premade or 'raw text'} {self.response}"
        prompt = f'{self.prompt} then "{self.context}"' if self.context else self.prompt
        fields = {
            "conversation" if self.is_conversation else "prompt": prompt,
            **self._described_answers(),
            "margin": self.margin and f'"{self.margin}"',
            "system": f'"{self.system_column}"' if self.system_column else self.system,
            "history": self.history and f'"{self.history}"',
            "tools": self.tools and f'"{self.tools}"',
            "images": self.images and f'"{self.images}"',
        }
        return ", ".join(f"{role} {field}" for role, field in fields.items() if field)

    @property
    def columns(self) -> list[str]:
        """The columns that are read."""
        fields = filter(None, (self.prompt, self.response, self.rejected, self.system))
        winner = self.winner.column if self.winner else None
        judgements = (winner, self.verdict, self.margin)
        named = (self.context, *judgements, self.system_column, self.history, self.tools, self.images, self.labels)
        masks = (self.attention_mask, *self.loss_masks)
        return [*(name for field in fields for name in field.names), *filter(None, (*named, *masks))]

    def _described_answers(self) -> dict[str, Field | str | None]:
        if self.winner:
            return {"answers": f"{self.response} and {self.rejected}", "preferred": f'"{self.winner.column}"'}
        return {"chosen" if self.rejected else "response": self.response, "rejected": self.rejected}

    def without_fixed_text(self) -> "Layout":
        """Reads only what the rows say, without what the settings add to every prompt."""
        system = self.system.without_fixed_text() if self.system and self.system.names else None
        prompt = self.prompt and self.prompt.without_fixed_text()
        return replace(self, prompt=prompt, system=system, prompt_with_context=None)

    def is_undesirable(self, row: dict[str, Any], *, is_required: bool = False) -> bool:
        if self.verdict is None or not (as_text(value := cell(row, self.verdict)).strip() or is_required):
            return False
        verdict = verdict_of(value)
        if verdict is None:
            raise BadRow(f'has a "{self.verdict}" that is neither true nor false', detail=as_text(value)[:40])
        return not verdict

    def is_tie(self, row: dict[str, Any]) -> bool:
        return self.winner is not None and self.winner.place_in(row) is None

    def conversation(self, row: dict[str, Any], kind: ExampleKind) -> Conversation:
        if self.premade == "tokens" and self.response:
            labels = (cell(row, self.labels) or []) if self.labels else None  # A row that lacks them is bad.
            attention_mask = cell(row, self.attention_mask) if self.attention_mask else None
            loss_masks = [cell(row, name) for name in self.loss_masks]
            return from_tokens(self.response.value(row), labels, attention_mask, loss_masks)
        if self.premade and self.response:
            return from_segments(self.response.value(row))
        if self.takes_text_as_is and not self.prompt and self.response and self.rejected:
            texts = (self.response.value(row), self.rejected.value(row))
            if all(isinstance(text, str) and not as_turns(text) for text in texts):
                return _with_shared_prompt(*texts)
        if self.is_text and self.response:
            return Conversation(text=_required(self.response, as_text(self.response.value(row, as_json=True))))
        if self.winner and self.winner.place_in(row) == 1:
            return replace(self, response=self.rejected, rejected=self.response, winner=None).conversation(row, kind)
        remarks: set[str] = set()
        opening = self._opening(row, remarks)
        optional = kind == "prompts"
        history, answer = _last_answer(
            self._continued(opening, self.response, row, optional, remarks), optional, remarks
        )
        rejected = None
        if kind == "pairs" or (kind == "verdicts" and self.rejected):
            # Without a column of its own, the chosen answer is the conversation's last.
            other = self._continued(opening if self.response else history, self.rejected, row, False, remarks)
            other_history, rejected = _last_answer(other, False, remarks)
            if other_history != history:
                raise BadRow("has chosen and rejected conversations that differ before their last answer")
            if rejected == answer:
                raise BadRow("has the same chosen and rejected answer")
        if not history:
            raise BadRow("has no prompt before its answer", "name the prompt's column with data.prompt=COLUMN")
        has_default = self.system or self.system_column
        if has_default and history[0]["role"] != "system" and (system := self._system(row, remarks)).strip():
            history = [{"role": "system", "content": system}, *history]
        tools = read_tools(cell(row, self.tools)) if self.tools else None
        if self.reads_image_tags:
            history = with_tagged_images(history)
        history, images = place_images(history, sources_in(cell(row, self.images)) if self.images else None)
        desirable = None if kind != "verdicts" or rejected else not self.is_undesirable(row, is_required=True)
        margin = margin_of(row, self.margin) if self.margin else None
        return Conversation(history, answer, rejected, tools, None, remarks, images, desirable, margin)

    def _system(self, row: dict[str, Any], remarks: set[str]) -> str:
        value = cell(row, self.system_column) if self.system_column else ""
        own = read_text(parsed if holds_parts(content_of(parsed := structured(value))) else value or "", remarks)
        return own if own.strip() or not self.system else _text(self.system.value(row), remarks)

    def _opening(self, row: dict[str, Any], remarks: set[str]) -> list[Message]:
        if self.prompt is None:
            return []
        value = self.speakers.renamed(self.prompt.value(row))
        if turns := as_turns(value) if self.prompt.is_column else None:
            return read_messages(turns, remarks)
        if self.is_conversation:
            return read_messages([value] if isinstance(value, dict) else value, remarks)
        if holds_parts(value) and not self.context and not self.history:
            return read_messages([{"role": "user", "content": value}], remarks)
        text = _text(value, remarks)
        if self.context and (context := _text(cell(row, self.context), remarks)).strip():
            if self.prompt_with_context and (text.strip() or not self.prompt.is_column):
                text = self.prompt_with_context.value(row)
            else:
                text = f"{text}\n\n{context}" if text.strip() else context
        earlier = _history(cell(row, self.history), remarks) if self.history else []
        return [*earlier, {"role": "user", "content": _required(self.prompt, text)}]

    def _continued(
        self, opening: list[Message], field: Field | None, row: dict[str, Any], optional: bool, remarks: set[str]
    ) -> list[Message]:
        if field is None:
            return opening
        value = self.speakers.renamed(field.value(row, as_json=True))
        turns = (as_turns(value) if field.is_column else None) or (None if opening else transcript_turns(value))
        if not turns and not isinstance(value, str):
            if holds_parts(value):
                turns = [{"role": "assistant", "content": value}]
            elif isinstance(value, list | dict) and not optional:
                remarks.add("json_answer")
        if turns:
            messages = read_messages(turns, remarks)
            # Preference sets often repeat the prompt at the start of each answer's conversation.
            if messages[0]["role"] != "assistant":
                has_system = opening and opening[0]["role"] == "system" and messages[0]["role"] != "system"
                return opening[:1] + messages if has_system else messages
            return opening + messages
        text = _text(value, remarks) if isinstance(value, str) else as_text(value)
        if opening and opening[-1]["role"] == "assistant" and not self.rejected:
            if text.strip() not in opening[-1]["content"]:  # Usually the column only repeats that answer.
                remarks.add(f"two_answers:{field}")
            return opening
        if optional and not text.strip():
            return opening
        return [*opening, {"role": "assistant", "content": _required(field, text)}]


def _with_shared_prompt(chosen: str, rejected: str) -> Conversation:
    """Takes what both texts begin with for the prompt. A space at its end belongs to the answers' first words."""
    prompt = commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071 - characters are what is wanted
    if chosen == rejected or not prompt.strip():
        raise BadRow("has chosen and rejected texts that do not begin alike and then differ", "give a prompt column")
    answers = [{"role": "assistant", "content": text.removeprefix(prompt)} for text in (chosen, rejected)]
    return Conversation([{"role": "user", "content": prompt}], answers[0], answers[1])


def _text(value: Any, remarks: set[str]) -> str:
    """A cell's text, also where it is in parts, which a table can only hold written out."""
    if isinstance(value, str):
        if not _WRITTEN_PARTS.match(value) or not holds_only_text(parts := structured(value)):
            return value
        value = parts
    return read_text(value, remarks)


def _required(field: Field, text: str) -> str:
    if not text.strip():
        raise BadRow(f"has an empty {field}", "fill them in")
    return text


def _last_answer(messages: list[Message], optional: bool, remarks: set[str]) -> tuple[list[Message], Message | None]:
    if optional and (not messages or messages[-1]["role"] != "assistant"):
        return messages, None
    for index in range(len(messages) - 1, -1, -1):
        if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0:
            return messages[:index], messages[index]
        remarks.add("after_answer")
    raise BadRow("has no assistant message to learn", "add the answers")


def _history(value: Any, remarks: set[str]) -> list[Message]:
    """Reads Alpaca's earlier turns: [[question, answer], ...]."""
    value = structured(value)
    if not value:
        return []
    if turns := as_turns(value):
        return read_messages(turns, remarks)
    if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise BadRow("has a history that is not a list of [question, answer] pairs")
    roles = ("user", "assistant")
    return read_messages(
        [{"role": role, "content": pair[at]} for pair in value for at, role in enumerate(roles)], remarks
    )
