"""Turns conversations into examples for a task."""

from dataclasses import dataclass, field
from typing import Any

from ftlaunch.config.schema import Config
from ftlaunch.data.chat.messages import Conversation, Message
from ftlaunch.data.chat.pieces import BREAK, PieceTokenizer
from ftlaunch.data.chat.template import ChatTemplate, Tools
from ftlaunch.data.chat.turns import Piece, Turns
from ftlaunch.data.cutting import cut_middle, prompt_room, windows
from ftlaunch.data.rows import BadRow, as_text
from ftlaunch.data.store import IGNORE_INDEX, Example

_TEXT_PROMPT_TOKENS = 32


@dataclass(slots=True)
class Draft:
    """A conversation as text. Each sequence of a causal model's ends with its answer."""

    sequences: list[list[Piece]]
    prompt: str | None = None
    """The generation prompt, where it is wanted and differs from the first sequence's first piece."""
    reference: str | None = None
    is_text: bool = False
    remarks: set[str] = field(default_factory=set)


@dataclass(slots=True)
class Encoded:
    examples: list[Example]
    prompt_ids: list[int]
    remarks: set[str]
    """Keys of `tally.REMARKS`."""


class Encoder:
    def __init__(self, config: Config, tokenizer: Any, end_ids: list[int], limit: int, encoder_decoder: bool) -> None:
        self.kind, self.limit, self.encoder_decoder = config.task_spec.examples, limit, encoder_decoder
        self.tokens = PieceTokenizer(tokenizer, config.tokenizer.add_tokens)
        self.template = (
            ChatTemplate(tokenizer, config.tokenizer.template_args, end_ids) if tokenizer.chat_template else None
        )
        self.eos: int = end_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.unknown: int | None = None if tokenizer.unk_token_id in end_ids else tokenizer.unk_token_id

    def draft(self, conversation: Conversation, *, with_prompt: bool = False) -> Draft:
        if conversation.text is not None:
            # Raw text is often formatted already, so its special tokens are meant.
            remarks = {"special_tokens"} if self.tokens.special.search(conversation.text) else set()
            return Draft([[Piece(conversation.text, True)]], is_text=True, remarks=remarks)
        answers = [each for each in (conversation.answer, conversation.rejected) if each and self.kind != "prompts"]
        original = [conversation.history + answers, conversation.tools]
        messages, tools = escaped = self.tokens.escape_special_tokens(original)
        draft = self._chat(messages, tools, len(answers), with_prompt)
        if escaped != original:
            draft.remarks.add("special_text")
        if self.kind == "prompts" and conversation.answer:
            draft.reference = _plain(conversation.answer)
        return draft

    def _chat(self, messages: list[Message], tools: Tools, answer_count: int, with_prompt: bool) -> Draft:
        if self.template:
            messages, tools = self.template.adapt(messages, tools)
        split = len(messages) - answer_count
        history, answers = messages[:split], messages[split:]
        if self.encoder_decoder or not self.template:
            source = self.template.render(history, tools, prompt=True) if self.template else _transcript(history, tools)
            sequences = [[Piece(source, False)], *([Piece(_plain(each), True)] for each in answers)]
            return Draft(sequences, reference=_plain(answers[0]).replace(BREAK, "") if answers else None)
        turns = Turns(self.template, history, tools)
        # Only the last answers of a pair differ, so only they are compared.
        context = turns.context() if self.kind == "responses" and answers else [Piece(turns.prompt, False)]
        texts = [turns.answer(each) for each in answers]
        draft = Draft([[*context, Piece(text, True)] for text in texts] or [context])
        if with_prompt and texts:
            draft.prompt = turns.prompt if len(context) > 1 else None
            written = texts[0].removesuffix(self.template.end or "")
            draft.reference = self.tokens.special.sub("", written).replace(BREAK, "").strip()
        return draft

    def encode(self, drafts: list[Draft]) -> list[Encoded | BadRow]:
        """Many drafts at once, which lets the tokenizer use every core."""
        sequences = [each for draft in drafts for each in (*draft.sequences, [Piece(draft.prompt or "", False)])]
        encoded = iter(self.tokens.encode(sequences))
        results: list[Encoded | BadRow] = []
        for draft in drafts:
            pieces, (prompt,) = [next(encoded) for _ in draft.sequences], next(encoded)
            try:
                if draft.is_text:
                    results.append(self._text(draft, pieces[0][0]))
                elif self.encoder_decoder:
                    results.append(self._source_and_target(draft, [ids for (ids,) in pieces]))
                else:
                    results.append(self._causal(draft, pieces, prompt))
            except BadRow as bad:
                results.append(bad)
        return results

    def started(self, ids: list[int]) -> list[int]:
        """Raw text behind the tokenizer's start token, unless the text has spelled it out."""
        return ids if ids[: len(self.tokens.before)] == self.tokens.before else self.tokens.before + ids

    def _text(self, draft: Draft, ids: list[int]) -> Encoded:
        self._check_answer(draft, ids)
        ids = self.started(ids if ids[-1] == self.eos else [*ids, self.eos])
        parts = windows(ids, self.limit)
        if not parts:
            raise BadRow("has no text to learn")
        if len(parts) > 1:
            draft.remarks.add("text_split")
        examples = [Example(part, [IGNORE_INDEX, *part[1:]]) for part in parts]
        return Encoded(examples, parts[0][: min(_TEXT_PROMPT_TOKENS, len(parts[0]) // 2)], draft.remarks)

    def _source_and_target(self, draft: Draft, sequences: list[list[int]]) -> Encoded:
        source, *targets = sequences
        source = source if self.template else self.tokens.before + source + self.tokens.after
        source = self._fit(draft, source, self.limit)
        for target in targets:
            self._check_answer(draft, target)
            target.append(self.eos)
            if len(target) > self.limit:
                draft.remarks.add("answer_cut")
                del target[self.limit :]
        rejected = (source, targets[1]) if len(targets) > 1 else (None, None)
        return Encoded([Example(source, targets[0] if targets else [], *rejected)], source, draft.remarks)

    def _causal(self, draft: Draft, sequences: list[list[list[int]]], prompt: list[int]) -> Encoded:
        if not draft.sequences[0][-1].learned:
            ids = self._fit(draft, sequences[0][0], self.limit)
            return Encoded([Example(ids, [IGNORE_INDEX] * len(ids))], ids, draft.remarks)
        ids, labels = [], []
        for piece, piece_ids in zip(draft.sequences[0][:-1], sequences[0], strict=False):
            ids += piece_ids
            labels += piece_ids if piece.learned else [IGNORE_INDEX] * len(piece_ids)
        if not ids:
            raise BadRow("has a prompt that gives no tokens")
        answers = [sequence[-1] for sequence in sequences]
        room = prompt_room(len(ids), max(map(len, answers)), self.limit)
        if room < len(ids):
            draft.remarks.add("prompt_cut")
            ids, labels = cut_middle(ids, labels, room)
            prompt = cut_middle(prompt, [IGNORE_INDEX] * len(prompt), room)[0]
        for answer in answers:
            self._check_answer(draft, answer)
            if room + len(answer) > self.limit:
                draft.remarks.add("answer_cut")
                del answer[self.limit - room :]
        rejected = (ids + answers[1], labels + answers[1]) if len(answers) > 1 else (None, None)
        if len(answers) > 1 and answers[0] == answers[1]:
            raise BadRow("has answers that do not differ within the length limit", "raise data.max_length")
        return Encoded([Example(ids + answers[0], labels + answers[0], *rejected)], prompt or ids, draft.remarks)

    def _fit(self, draft: Draft, ids: list[int], room: int) -> list[int]:
        if len(ids) > room:
            draft.remarks.add("prompt_cut")
        return cut_middle(ids, [IGNORE_INDEX] * len(ids), room)[0]

    def _check_answer(self, draft: Draft, ids: list[int]) -> None:
        if not ids:
            raise BadRow("has an answer that gives no tokens")
        if self.unknown is not None and self.unknown in ids:
            draft.remarks.add("unknown_token")


def _plain(message: Message) -> str:
    calls = [as_text(call["function"]) for call in message.get("tool_calls", [])]
    return "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))


def _transcript(history: list[Message], tools: Tools) -> str:
    """An encoder's input: a lone prompt as it is, and a longer conversation with its speakers named."""
    named = sum(each["role"] != "system" for each in history) > 1
    lines = [
        f"{each['role'].capitalize()}: {_plain(each)}" if named and each["role"] != "system" else _plain(each)
        for each in history
    ]
    return "\n\n".join([as_text(tools), *lines] if tools else lines)
