"""`/v1/chat/completions` and `/v1/completions`."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import accumulate
from typing import Any

from ftlaunch.serving.answering import Answer, Answerer, End, Scored
from ftlaunch.serving.pieces import Piece, Reasoning, Text, ToolCall
from ftlaunch.serving.requests import BadRequest, ChatRequest, CompletionRequest, Request

Json = dict[str, Any]


class _Completion:
    """The reply to one request. `events` yields its chunks, after which `whole` gives all of it at once."""

    chunk_object: str
    whole_object: str

    def __init__(self, request: Request, model: str, prompts: list[list[int]], answers: list[Answer]) -> None:
        self._request = request
        self._answers = answers
        self._prompt_tokens = sum(map(len, prompts))
        self._header = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._pieces: list[list[Piece]] = [[] for _ in answers]
        self._scores: list[list[Scored]] = [[] for _ in answers]
        self._ends: dict[int, End] = {}

    async def events(self) -> AsyncGenerator[Json]:
        for index in range(len(self._answers)):
            yield self._chunk(index, self._opening(index))
        async with aclosing(_interleaved(self._answers)) as pieces:
            async for index, piece in pieces:
                if isinstance(piece, End):
                    self._ends[index] = piece
                    yield self._chunk(index, self._delta(index, None), piece.reason)
                elif isinstance(piece, Scored):
                    yield self._chunk(index, self._delta(index, None) | self._log_probs([piece], self._scores[index]))
                    self._scores[index].append(piece)
                else:
                    yield self._chunk(index, self._delta(index, piece))
                    self._pieces[index].append(piece)
        if self._request.stream_options.include_usage:
            yield self._header | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = []
        for index, end in sorted(self._ends.items()):
            log_probs = {} if self._request.alternatives is None else self._log_probs(self._scores[index], [])
            choices.append(_choice(index, self._content(index) | log_probs, end.reason))
        return self._header | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _opening(self, index: int) -> Json:
        """What a choice's first chunk holds."""
        raise NotImplementedError

    def _delta(self, index: int, piece: Piece | None) -> Json:
        """What a chunk holds for one piece, or for none."""
        raise NotImplementedError

    def _content(self, index: int) -> Json:
        """What a whole choice holds."""
        raise NotImplementedError

    def _log_probs(self, scores: list[Scored], earlier: list[Scored]) -> Json:
        """What a choice holds for these tokens, which follow the `earlier` ones."""
        raise NotImplementedError

    def _chunk(self, index: int, content: Json, reason: str | None = None) -> Json:
        return self._header | {"object": self.chunk_object, "choices": [_choice(index, content, reason)]}

    def _joined(self, index: int, kind: type[Text] | type[Reasoning]) -> str:
        return "".join(piece.text for piece in self._pieces[index] if isinstance(piece, kind))

    def _usage(self) -> Json:
        answered = sum(end.tokens for end in self._ends.values())
        asked = self._prompt_tokens
        return {"prompt_tokens": asked, "completion_tokens": answered, "total_tokens": asked + answered}


def _choice(index: int, content: Json, reason: str | None) -> Json:
    return {"index": index, "logprobs": None, **content, "finish_reason": reason}


async def _interleaved(answers: list[Answer]) -> AsyncGenerator[tuple[int, Piece | Scored | End]]:
    """Runs all answers at once, and yields each piece as it comes, with the number of its answer."""
    coming = {asyncio.ensure_future(anext(answer)): index for index, answer in enumerate(answers)}
    try:
        while coming:
            done, _ = await asyncio.wait(coming, return_when=asyncio.FIRST_COMPLETED)
            for task in sorted(done, key=coming.__getitem__):
                index = coming.pop(task)
                if not isinstance(task.result(), End):
                    coming[asyncio.ensure_future(anext(answers[index]))] = index
                yield index, task.result()
    finally:
        for task in coming:
            task.cancel()


class ChatCompletion(_Completion):
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, answerer: Answerer, request: ChatRequest, model: str) -> None:
        prompt = answerer.encode_messages("messages", request.messages, request.offered_tools)
        limits = [limit for limit in (request.max_completion_tokens, request.max_tokens) if limit]
        answers = [answerer.reply(request, prompt, min(limits, default=None), choice) for choice in range(request.n)]
        super().__init__(request, model, [prompt], answers)

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _delta(self, index: int, piece: Piece | None) -> Json:
        match piece:
            case Text(text):
                return {"delta": {"content": text}}
            case Reasoning(text):
                return {"delta": {"reasoning_content": text}}
            case ToolCall():
                return {"delta": {"tool_calls": [{"index": len(self._calls(index)), **_call(piece)}]}}
        return {"delta": {}}

    def _content(self, index: int) -> Json:
        message: Json = {"role": "assistant", "content": self._joined(index, Text)}
        if reasoning := self._joined(index, Reasoning).strip():
            message["reasoning_content"] = reasoning
        if calls := self._calls(index):
            message["tool_calls"] = [_call(call) for call in calls]
            message["content"] = message["content"] or None
        return {"message": message}

    def _log_probs(self, scores: list[Scored], earlier: list[Scored]) -> Json:
        content = [
            _token(each.token, each.log_prob) | {"top_logprobs": [_token(*other) for other in each.likeliest]}
            for each in scores
        ]
        return {"logprobs": {"content": content, "refusal": None}}

    def _calls(self, index: int) -> list[ToolCall]:
        return [piece for piece in self._pieces[index] if isinstance(piece, ToolCall)]


def _token(text: str, log_prob: float) -> Json:
    is_part_of_character = "\N{REPLACEMENT CHARACTER}" in text
    return {"token": text, "logprob": log_prob, "bytes": None if is_part_of_character else list(text.encode())}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class TextCompletion(_Completion):
    chunk_object = "text_completion"
    whole_object = "text_completion"

    def __init__(self, answerer: Answerer, request: CompletionRequest, model: str) -> None:
        prompts = []
        answers = []
        self._echoes = []
        for given in _each_prompt(request.prompt):
            prompt = answerer.encode_text(given)
            text = given if isinstance(given, str) else answerer.trained.tokenizer.decode(given)
            prompts.append(prompt)
            for choice in range(request.n):
                answers.append(answerer.continue_text(request, prompt, request.max_tokens, choice))
                self._echoes.append(text if request.echo else "")
        super().__init__(request, model, prompts, answers)

    def _opening(self, index: int) -> Json:
        return {"text": self._echoes[index]}

    def _delta(self, index: int, piece: Piece | None) -> Json:
        return {"text": piece.text if isinstance(piece, Text) else ""}

    def _content(self, index: int) -> Json:
        return {"text": self._echoes[index] + self._joined(index, Text)}

    def _log_probs(self, scores: list[Scored], earlier: list[Scored]) -> Json:
        start = sum(len(each.token) for each in earlier)
        offsets = accumulate((len(each.token) for each in scores), initial=start)
        log_probs = {
            "tokens": [each.token for each in scores],
            "token_logprobs": [each.log_prob for each in scores],
            "top_logprobs": [dict([*each.likeliest, (each.token, each.log_prob)]) for each in scores],
            "text_offset": list(offsets)[:-1],
        }
        return {"logprobs": log_probs}


def _each_prompt(prompt: Any) -> Iterator[str | list[int]]:
    """Yields the prompts of a request, which gives one or a list of them, as text or as tokens."""
    if not prompt:
        raise BadRequest("prompt", "it is empty")
    if isinstance(prompt, str) or isinstance(prompt[0], int):
        yield prompt
    else:
        yield from prompt
