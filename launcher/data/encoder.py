"""Turns conversations into examples for a task."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from ftlaunch.config.schema import Config
from ftlaunch.data.chat.checks import TEMPLATE_FIX, check_shown
from ftlaunch.data.chat.messages import Conversation, Message, Tools
from ftlaunch.data.chat.parts import IMAGE
from ftlaunch.data.chat.pieces import BREAK, PieceTokenizer
from ftlaunch.data.chat.saving import Sample
from ftlaunch.data.chat.template import ChatTemplate
from ftlaunch.data.chat.turns import Piece, Turns, problem_with_shape, shape_of
from ftlaunch.data.cutting import cut_middle, prompt_room, windows
from ftlaunch.data.images.files import name_of, open_image, read_image
from ftlaunch.data.images.processor import ImageProcessor
from ftlaunch.data.lengths import LengthLimit
from ftlaunch.data.rows import BadRow, as_text
from ftlaunch.data.store import IGNORE_INDEX, Example
from ftlaunch.data.tokenizer import LABEL_START

_TEXT_PROMPT_TOKENS = 32
_ESCAPED_BREAK = ascii(BREAK)[1:-1]


@dataclass(slots=True)
class Draft:
    """A conversation as text. Each sequence of a causal model's ends with its answer."""

    sequences: list[list[Piece]]
    prompt: str | None = None
    """The generation prompt, where it is wanted and differs from the first sequence's first piece."""
    reference: str | None = None
    is_text: bool = False
    remarks: set[str] = field(default_factory=set)
    rendered: Sample | None = None
    """What the chat template made the prompt from."""
    steps: frozenset[str] = frozenset()
    """The steps of `adaptations.STEPS` that it needed."""
    desirable: bool | None = None
    margin: float | None = None
    images: Sequence[bytes] = ()
    image_ids: frozenset[int] = frozenset()
    """The special tokens that its images became."""
    pixel_values: int = 0


@dataclass(slots=True)
class Encoded:
    examples: list[Example]
    prompt_ids: list[int]
    remarks: set[str]
    """Keys of `tally.REMARKS`."""


class Encoder:
    def __init__(
        self, config: Config, tokenizer: Any, end_ids: list[int], limit: LengthLimit, encoder_decoder: bool
    ) -> None:
        self.kind = config.task_spec.examples
        self.encoder_decoder = encoder_decoder
        self.limit = limit.tokens
        self._length_limit = limit
        self.train_on, self._may_fetch = config.data.train_on, config.data.image_urls
        self._scores_whole_turns = config.task_spec.gives_scores  # as `apply_chat_template` writes them
        self.template = (
            ChatTemplate(tokenizer, config.tokenizer.template_args, end_ids) if tokenizer.chat_template else None
        )
        self.eos: int = end_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.tokens = PieceTokenizer(tokenizer, config.tokenizer.add_tokens, tokenizer.convert_ids_to_tokens(end_ids))
        self.unknown: int | None = None if tokenizer.unk_token_id in end_ids else tokenizer.unk_token_id
        self._label_start: list[int] = tokenizer.init_kwargs.get(LABEL_START, [])

    def draft(self, conversation: Conversation, *, with_prompt: bool = False, checked: bool = True) -> Draft:
        """Renders a conversation. A prompt that is only to be answered need not be `checked` for lost messages."""
        if conversation.text is not None:
            # Raw text is often formatted already, so its special tokens are meant.
            remarks = {"special_tokens"} if self.tokens.special.search(conversation.text) else set()
            remarks.update(f"lost_text:{name}" for name in self.tokens.unwritable(conversation.text))
            return Draft([[Piece(conversation.text, True)]], is_text=True, remarks=remarks)
        remarks, tools = set(conversation.remarks), conversation.tools
        answers = [each for each in (conversation.answer, conversation.rejected) if each and self.kind != "prompts"]
        messages = [self._cleaned(each, remarks) for each in (*conversation.history, *answers)]
        if tools and (tools := self.tokens.escape_special_tokens(tools)) != conversation.tools:
            remarks.add("special_text")
        split = len(conversation.history)
        if self.template and not self.encoder_decoder:
            draft = self._chat(self.template, messages[:split], messages[split:], tools, with_prompt, checked)
        else:
            draft = self._source_and_answers(messages[:split], messages[split:], tools, checked)
        if "special_text" in remarks and any(_ESCAPED_BREAK in text for each in draft.sequences for text, _ in each):
            raise BadRow("has special-token text in a tool or a call, where this chat template garbles it", "remove it")
        draft.remarks |= remarks
        draft.desirable = conversation.desirable
        draft.margin = conversation.margin
        if self.kind == "prompts" and conversation.answer:
            draft.reference = _plain(conversation.answer)
        return draft

    def add_images(self, draft: Draft, sources: list[str | bytes], folder: Path, processor: ImageProcessor) -> None:
        """Reads and checks a draft's images, and writes their tokens where the chat template has marked them."""
        draft.images = [read_image(source, folder, self._may_fetch) for source in sources]
        named = zip(draft.images, map(name_of, sources), strict=True)
        expansion = processor.expand([open_image(data, name, draft.remarks) for data, name in named])

        def expanded(pieces: list[Piece]) -> list[Piece]:
            parts, texts = [piece.text.split(processor.token) for piece in pieces], iter(expansion.texts)
            if sum(len(each) - 1 for each in parts) != len(sources):
                raise BadRow("has an image that the chat template leaves out", TEMPLATE_FIX)
            return [
                Piece(first + "".join(next(texts) + text for text in others), piece.learned)
                for piece, (first, *others) in zip(pieces, parts, strict=True)
            ]

        draft.sequences = list(map(expanded, draft.sequences))
        draft.prompt = draft.prompt and expanded([Piece(draft.prompt, False)])[0].text
        special = {processor.token, *self.tokens.special.findall("".join(expansion.texts))}
        draft.image_ids = frozenset(self.tokens.tokenizer.convert_tokens_to_ids(list(special)))
        draft.pixel_values = expansion.pixel_values
        if draft.rendered:  # The saved template is tried on text.
            messages, tools = draft.rendered
            draft.rendered = [each | {"content": each["content"].replace(IMAGE, "")} for each in messages], tools

    def _cleaned(self, message: Message, remarks: set[str]) -> Message:
        """The message with its reasoning apart, no end token of its own, and other special-token text kept as text."""
        if message["role"] == "assistant":
            if (content := self.tokens.without_end_token(message["content"])) != message["content"]:
                remarks.add("end_token")
                message = message | {"content": content}
            if lost := self.tokens.unwritable(content):
                remarks.update(f"lost_text:{name}" for name in lost)
            if self.template and not self.encoder_decoder:
                message = self.template.with_reasoning_apart(message)
        if len(message) == 2 and not self.tokens.special.search(message["content"]):
            return message
        if (escaped := self.tokens.escape_special_tokens(message, message["role"] == "assistant")) != message:
            remarks.add("special_text")
        return dict(escaped)

    def _source_and_answers(self, history: list[Message], answers: list[Message], tools: Tools, checked: bool) -> Draft:
        draft = Draft([], reference=_plain(answers[0]).replace(BREAK, "") if answers else None)
        if self.template:
            history = self.template.with_call_ids(history)
            draft.rendered, draft.steps = (history, tools), self.template.steps_for(history, tools)
            source = self.template.render(history, tools, draft.steps, True)
            check_shown(source, history if checked else [])
        else:
            source = _transcript(history, tools)
        if self.train_on == "responses" and any(
            each["role"] == "assistant" and "weight" not in each for each in history
        ):
            draft.remarks.add("unlearned_answer:an encoder-decoder learns only the last")
        draft.sequences = [[Piece(source, False)], *([Piece(_plain(each), True)] for each in answers)]
        return draft

    def _chat(
        self,
        template: ChatTemplate,
        history: list[Message],
        answers: list[Message],
        tools: Tools,
        with_prompt: bool,
        checked: bool,
    ) -> Draft:
        steps, remarks = template.steps_for(history + answers, tools), set[str]()
        shapes = [shape_of([*history, each]) for each in answers]
        if len(history) > 1 or any(len(each) > 2 for each in answers):
            answers = [template.with_call_ids([*history, each])[-1] for each in answers]
            history = template.with_call_ids(history)
        earlier = self._earlier_answers(history, remarks) if answers and len(history) > 1 else ()
        turns = Turns(template, history, tools, steps, earlier)
        context = turns.context() if checked else [Piece(turns.prompt(), False)]
        texts = [turns.answer(each) + template.trailer * self._scores_whole_turns for each in answers]
        for shape in shapes:
            if problem := problem_with_shape(template, shape, bool(tools), steps, earlier):
                raise BadRow(*problem)
        if self.train_on == "all" and answers:
            # The pieces alternate between the messages before an earlier answer and that answer.
            edges = [0, *(edge for index in earlier for edge in (index, index + 1)), len(history)]
            context = [
                Piece(piece.text, all("weight" not in each for each in history[start:end]))
                for piece, (start, end) in zip(context, pairwise(edges), strict=True)
            ]
        sequences = [[*context, Piece(text, True)] for text in texts] or [context]
        draft = Draft(sequences, remarks=remarks | turns.remarks, rendered=(history, tools), steps=steps)
        if with_prompt and texts:
            draft.prompt = turns.prompt() if earlier else None
            draft.reference = self.tokens.special.sub("", texts[0]).replace(BREAK, "").strip()
        return draft

    def _earlier_answers(self, history: list[Message], remarks: set[str]) -> tuple[int, ...]:
        """The places of the answers in `history` that need a piece of their own."""
        # Only the last answers of a pair differ, so only they are compared.
        if self.kind != "responses" or self.train_on == "last":
            return ()
        places = [index for index, each in enumerate(history) if each["role"] == "assistant"]
        if self.train_on != "all":
            places = [index for index in places if "weight" not in history[index]]
        first_question = next((index for index, each in enumerate(history) if each["role"] == "user"), len(history))
        if places and places[0] < first_question and self.train_on != "all":
            remarks.add("unlearned_answer:a greeting that nothing prompts")
        return tuple(index for index in places if index > first_question)

    def encode(self, drafts: list[Draft]) -> list[Encoded | BadRow]:
        """Tokenizes many drafts at once, since they share much."""
        prompts = iter(self.tokens.encode([[Piece(draft.prompt, False)] for draft in drafts if draft.prompt]))
        encoded = iter(self.tokens.encode([each for draft in drafts for each in draft.sequences]))
        results: list[Encoded | BadRow] = []
        for draft in drafts:
            pieces, prompt = [next(encoded) for _ in draft.sequences], next(prompts)[0] if draft.prompt else []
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
            target[:] = [*self._label_start, *target, self.eos]
            if len(target) > self.limit:
                self._note_cut(draft, "answer_cut", len(target))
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
        longest_answer = max(map(len, answers))
        length = len(ids) + longest_answer
        room = prompt_room(len(ids), longest_answer, self.limit) if length > self.limit else len(ids)
        if room < len(ids):
            self._note_cut(draft, "prompt_cut", length)
            ids, labels = cut_middle(ids, labels, room, self.train_on == "all", draft.image_ids)
            prompt = cut_middle(prompt, [IGNORE_INDEX] * len(prompt), room, spared=draft.image_ids)[0]
        if draft.image_ids and self.train_on == "all":
            labels = [IGNORE_INDEX if label in draft.image_ids else label for label in labels]
        labels[0] = IGNORE_INDEX  # Nothing predicts the first token.
        for answer in answers:
            self._check_answer(draft, answer)
            if room + len(answer) > self.limit:
                self._note_cut(draft, "answer_cut", length)
                del answer[self.limit - room :]
        if len(answers) > 1 and answers[0] == answers[1]:
            raise BadRow("has answers that do not differ within the length limit", "raise data.max_length")
        examples = [Example(ids + answer, labels + answer, desirable=draft.desirable) for answer in answers]
        if len(examples) > 1:
            chosen, rejected = examples
            examples = [
                Example(chosen.input_ids, chosen.labels, rejected.input_ids, rejected.labels, margin=draft.margin)
            ]
            if self.kind == "verdicts":
                examples = [replace(chosen, desirable=True), replace(rejected, desirable=False)]
        return Encoded(examples, prompt or ids, draft.remarks)

    def _fit(self, draft: Draft, ids: list[int], room: int) -> list[int]:
        if len(ids) > room:
            self._note_cut(draft, "prompt_cut", len(ids))
        return cut_middle(ids, [IGNORE_INDEX] * len(ids), room)[0]

    def _note_cut(self, draft: Draft, remark: str, length: int) -> None:
        """Remarks on a cut that the user has asked for, and raises `BadRow` for any other."""
        if not self._length_limit.may_cut:
            problem = f"is longer than the {self.limit:,} tokens that the model has room for"
            raise BadRow(problem, self._length_limit.advice, f"{length:,} tokens")
        draft.remarks.add(remark)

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
