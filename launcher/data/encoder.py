"""Turns conversations into examples for a task."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from ftlaunch.config.schema import Config
from ftlaunch.data.chat.checks import TEMPLATE_FIX, check_shown
from ftlaunch.data.chat.messages import Conversation, Message, Tools
from ftlaunch.data.chat.parts import IMAGE
from ftlaunch.data.chat.pieces import PieceTokenizer
from ftlaunch.data.chat.plain_tokens import with_one_prompt
from ftlaunch.data.chat.saving import Sample
from ftlaunch.data.chat.template import BREAK, ChatTemplate
from ftlaunch.data.chat.turns import Piece, Turns, problem_with_shape, shape_of
from ftlaunch.data.cutting import cut_middle, cut_turns, prompt_room, windows
from ftlaunch.data.images.files import name_of, open_image, read_image
from ftlaunch.data.images.processor import ImageProcessor
from ftlaunch.data.images.scaling import as_png, scaled
from ftlaunch.data.lengths import LengthLimit
from ftlaunch.data.rows import BadRow, as_text
from ftlaunch.data.store import IGNORE_INDEX, Example
from ftlaunch.data.style import Style, style_of_prompts
from ftlaunch.data.tokenizer import LABEL_START, with_template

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
    tokens: tuple[list[int], list[int]] | None = None
    """The ids and labels of a row that is tokenized already."""
    is_segmented: bool = False
    """The one sequence is a row's own segments, to which nothing is added."""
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
    """None of them, for a row that is left out for its length."""
    prompt_ids: list[int]
    remarks: set[str]
    """Keys of `tally.REMARKS`."""


class Encoder:
    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        end_ids: list[int],
        limit: LengthLimit,
        encoder_decoder: bool,
        style: Style | None = None,
    ) -> None:
        self.style = style or style_of_prompts(config)
        if self.style.template:
            tokenizer = with_template(tokenizer, self.style.template)
        self.kind = config.task_spec.examples
        self.encoder_decoder = encoder_decoder
        self.limit = limit.tokens
        self._length_limit = limit
        self._long_rows = self.style.long_rows if limit.may_cut else None
        self._settings = config.data
        self.train_on = self.style.train_on
        # A reward model scores whole turns, as `apply_chat_template` writes them.
        self._learns_separator = config.data.train_on_separator or config.task_spec.gives_scores
        self.template = None
        if tokenizer.chat_template:
            self.template = ChatTemplate(tokenizer, config.tokenizer.template_args, end_ids, bool(self.style.tokenize))
        self.eos: int = end_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self.tokens = PieceTokenizer(tokenizer, config.tokenizer.add_tokens, tokenizer.convert_ids_to_tokens(end_ids))
        self.unknown: int | None = None if tokenizer.unk_token_id in end_ids else tokenizer.unk_token_id
        self._label_start: list[int] = tokenizer.init_kwargs.get(LABEL_START, [])
        # The tools that drop a long row count the end of its text, which is not learned.
        unlearned = self.template.trailer if self.template and not self._learns_separator else ""
        self._tail = len(self.tokens.encode([[Piece(unlearned, False)]], "apart")[0][0])

    def draft(self, conversation: Conversation, *, with_prompt: bool = False, checked: bool = True) -> Draft:
        """Renders a conversation. A prompt that is only to be answered need not be `checked` for lost messages."""
        if conversation.tokens:
            return Draft([], tokens=conversation.tokens)
        if conversation.segments:
            pieces = [Piece(text, is_learned or self.train_on == "all") for text, is_learned in conversation.segments]
            return Draft([pieces], is_segmented=True)
        if conversation.text is not None:
            # Raw text is often formatted already, so its special tokens are meant.
            remarks = {"special_tokens"} if self.tokens.special.search(conversation.text) else set()
            remarks.update(f"lost_text:{name}" for name in self.tokens.unwritable(conversation.text))
            return Draft([[Piece(conversation.text, True)]], is_text=True, remarks=remarks)
        remarks = set(conversation.remarks)
        tools = conversation.tools
        answers = [each for each in (conversation.answer, conversation.rejected) if each and self.kind != "prompts"]
        messages = [self._cleaned(each, remarks) for each in (*conversation.history, *answers)]
        if (
            tools
            and not self.style.tokenize
            and (tools := self.tokens.escape_special_tokens(tools)) != conversation.tools
        ):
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
        draft.images = []
        images = []
        for source in sources:
            data = read_image(source, folder, self._settings.image_urls)
            original = open_image(data, name_of(source), draft.remarks)
            images.append(scaled(original, self._settings))
            draft.images.append(data if images[-1] is original else as_png(images[-1]))
        expansion = processor.expand(images)

        def expanded(pieces: list[Piece]) -> list[Piece]:
            parts = [piece.text.split(processor.token) for piece in pieces]
            texts = iter(expansion.texts)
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
            content = message["content"] if self.style.tokenize else self.tokens.without_end_token(message["content"])
            if content != message["content"]:
                remarks.add("end_token")
                message = message | {"content": content}
            if lost := self.tokens.unwritable(content):
                remarks.update(f"lost_text:{name}" for name in lost)
            if self.template and not self.encoder_decoder:
                message = self.template.with_reasoning_apart(message)
        if self.style.tokenize or (len(message) == 2 and not self.tokens.special.search(message["content"])):
            return message
        if (escaped := self.tokens.escape_special_tokens(message, message["role"] == "assistant")) != message:
            remarks.add("special_text")
        return dict(escaped)

    def _source_and_answers(self, history: list[Message], answers: list[Message], tools: Tools, checked: bool) -> Draft:
        draft = Draft([], reference=_plain(answers[0]).replace(BREAK, "") if answers else None)
        if self.template:
            history = self.template.with_call_ids(history)
            draft.rendered = (history, tools)
            draft.steps = self.template.steps_for(history, tools)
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
        steps = template.steps_for(history + answers, tools)
        remarks = set[str]()
        shapes = [shape_of([*history, each]) for each in answers]
        if len(history) > 1 or any(len(each) > 2 for each in answers):
            answers = [template.with_call_ids([*history, each])[-1] for each in answers]
            history = template.with_call_ids(history)
        earlier = self._earlier_answers(history, remarks) if answers and len(history) > 1 else ()
        turns = Turns(template, history, tools, steps, earlier)
        context = turns.context() if checked else [Piece(turns.prompt(), False)]
        texts = [turns.answer(each) + template.trailer * self._learns_separator for each in answers]
        if self._learns_separator:
            context = _with_separators_learned(context, template.trailer)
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
        way = self.style.tokenize
        prompts = iter(self.tokens.encode([[Piece(draft.prompt, False)] for draft in drafts if draft.prompt], way))
        encoded = iter(self.tokens.encode([each for draft in drafts for each in draft.sequences], way))
        results: list[Encoded | BadRow] = []
        for draft in drafts:
            pieces = [next(encoded) for _ in draft.sequences]
            prompt = next(prompts)[0] if draft.prompt else []
            try:
                if draft.tokens:
                    results.append(self._unprompted(draft, *draft.tokens))
                elif draft.is_segmented:
                    results.append(self._unprompted(draft, *_labelled(draft.sequences[0], pieces[0])))
                elif draft.is_text:
                    results.append(self._text(draft, pieces[0][0]))
                elif self.encoder_decoder:
                    results.append(self._source_and_target(draft, [ids for (ids,) in pieces]))
                else:
                    is_joined_pair = way == "whole" and len(pieces) > 1
                    results.append(self._causal(draft, with_one_prompt(pieces) if is_joined_pair else pieces, prompt))
            except BadRow as bad:
                results.append(bad)
        return results

    def started(self, ids: list[int]) -> list[int]:
        """Raw text behind the tokenizer's start token, unless the text has spelled it out."""
        return ids if ids[: len(self.tokens.before)] == self.tokens.before else self.tokens.before + ids

    def _text(self, draft: Draft, ids: list[int]) -> Encoded:
        self._check_answer(draft, ids)
        ids = self.started(ids if ids[-1] == self.eos else [*ids, self.eos])
        return self._unprompted(draft, ids, ids)

    def _unprompted(self, draft: Draft, ids: list[int], labels: list[int]) -> Encoded:
        """Makes the examples of a sequence that has no prompt. By default, a long one is split."""
        if self._is_left_out(draft, len(ids)):
            return Encoded([], [], draft.remarks)
        if len(ids) > self.limit and self._long_rows in ("cut_end", "cut_turns"):
            draft.remarks.add("text_cut")
            ids = ids[: self.limit]
        spans = windows(len(ids), self.limit, overlaps=self._long_rows != "split")
        if len(spans) > 1:
            draft.remarks.add("text_split")
        examples = [Example(ids[span], [IGNORE_INDEX, *labels[span][1:]]) for span in spans]
        examples = [each for each in examples if max(each.labels) != IGNORE_INDEX]
        if not examples:
            raise BadRow("has no text to learn")
        examples = [each for each in examples if len(each.input_ids) >= (self._settings.min_length or 0)]
        first = ids[spans[0]]
        return Encoded(examples, first[: min(_TEXT_PROMPT_TOKENS, len(first) // 2)], draft.remarks)

    def _is_left_out(self, draft: Draft, length: int) -> bool:
        """Whether the settings leave out a row of this length. Raises `BadRow` where they refuse it."""
        if length > self.limit and self._long_rows == "refuse":
            raise BadRow(f"is over {self.limit:,} tokens", self._length_limit.advice, f"{length:,} tokens")
        if length > self.limit and self._long_rows == "drop":
            draft.remarks.add("too_long")
        elif length < (self._settings.min_length or 0):
            draft.remarks.add("too_short")
        return bool(draft.remarks & {"too_long", "too_short"})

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
        ids, labels = _labelled(draft.sequences[0][:-1], sequences[0][:-1])
        if not ids:
            raise BadRow("has a prompt that gives no tokens")
        answers = [sequence[-1] for sequence in sequences]
        longest_answer = max(map(len, answers))
        length = len(ids) + longest_answer
        for answer in answers:
            self._check_answer(draft, answer)
        if self._is_left_out(draft, length + self._tail):
            return Encoded([], [], draft.remarks)
        if length > self.limit and self._long_rows in ("cut_end", "cut_turns") and not draft.image_ids:
            return self._cut_as_asked(draft, sequences[0][:-1], answers, prompt)
        room = prompt_room(len(ids), longest_answer, self.limit) if length > self.limit else len(ids)
        if room < len(ids):
            self._note_cut(draft, "prompt_cut", length)
            ids, labels = cut_middle(ids, labels, room, self.train_on == "all", draft.image_ids)
            prompt = cut_middle(prompt, [IGNORE_INDEX] * len(prompt), room, spared=draft.image_ids)[0]
        if draft.image_ids and self.train_on == "all":
            labels = [IGNORE_INDEX if label in draft.image_ids else label for label in labels]
        for answer in answers:
            if room + len(answer) > self.limit:
                self._note_cut(draft, "answer_cut", length)
                del answer[self.limit - room :]
        if len(answers) > 1 and answers[0] == answers[1]:
            raise BadRow("has answers that do not differ within the length limit", "raise data.max_length")
        return Encoded(self._examples(draft, ids, labels, answers), prompt or ids, draft.remarks)

    def _cut_as_asked(
        self, draft: Draft, context: list[list[int]], answers: list[list[int]], prompt: list[int]
    ) -> Encoded:
        """Cuts the end of the row, or of its turns. A row that keeps nothing to learn from is left out."""
        lengths = [*map(len, context), max(map(len, answers))]
        if self._long_rows == "cut_turns":
            kept = cut_turns(lengths, self.limit)
        else:
            kept = [max(0, self.limit - start) for start in accumulate([0, *lengths[:-1]])]
        context = [piece[:count] for piece, count in zip(context, kept, strict=False)]
        ids, labels = _labelled(draft.sequences[0][:-1], context)
        answers = [answer[: kept[-1]] for answer in answers]
        learns = answers[0] != answers[1] if len(answers) > 1 else max([*labels[1:], *answers[0], -1]) >= 0
        if not (ids and learns):
            return Encoded([], [], draft.remarks | {"too_long"})
        draft.remarks.add("answer_cut" if kept[-1] < lengths[-1] else "prompt_end_cut")
        return Encoded(self._examples(draft, ids, labels, answers), (prompt or ids)[: len(ids)], draft.remarks)

    def _examples(self, draft: Draft, ids: list[int], labels: list[int], answers: list[list[int]]) -> list[Example]:
        labels = [IGNORE_INDEX, *labels[1:]]  # Nothing predicts the first token.
        examples = [Example(ids + answer, labels + answer, desirable=draft.desirable) for answer in answers]
        if len(examples) > 1:
            chosen, rejected = examples
            examples = [
                Example(chosen.input_ids, chosen.labels, rejected.input_ids, rejected.labels, margin=draft.margin)
            ]
            if self.kind == "verdicts":
                examples = [replace(chosen, desirable=True), replace(rejected, desirable=False)]
        return examples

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


def _labelled(pieces: list[Piece], tokens: list[list[int]]) -> tuple[list[int], list[int]]:
    """Returns the pieces' tokens in a row, and their labels."""
    ids: list[int] = []
    labels: list[int] = []
    for piece, own in zip(pieces, tokens, strict=True):
        ids += own
        labels += own if piece.learned else [IGNORE_INDEX] * len(own)
    return ids, labels


def _with_separators_learned(context: list[Piece], trailer: str) -> list[Piece]:
    """Gives each earlier answer what follows its end token. A template may end the last one with more than that."""
    pieces = list(context)
    spaces = trailer.removesuffix(trailer.lstrip())
    for place in range(1, len(pieces) - 1, 2):
        answer, following = pieces[place : place + 2]
        separator = next(each for each in (trailer, spaces, "") if following.text.startswith(each))
        pieces[place] = Piece(answer.text + separator, answer.learned)
        pieces[place + 1] = Piece(following.text.removeprefix(separator), following.learned)
    return pieces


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
