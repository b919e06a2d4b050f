"""From a checked request to the pieces of its answers, in no endpoint's particular form."""

import random
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Literal

import xxhash

from ftlaunch.common.terminal import print_findings
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.data.store import read_manifest
from ftlaunch.findings import Refusal, warning
from ftlaunch.generation import generator
from ftlaunch.generation.responses import response_template
from ftlaunch.inference.models import TrainedRun
from ftlaunch.serving.constraints import grammar_for
from ftlaunch.serving.engine import Engine, Token
from ftlaunch.serving.pieces import ChatReader, Piece, PlainReader, Reader, StopFilter, Text, ToolCall
from ftlaunch.serving.requests import BadRequest, ConversationRequest, Request

LOWEST_LOG_PROB = -9999.0
"""What OpenAI gives for a token that is all but impossible. JSON has no infinity."""


@dataclass(frozen=True)
class End:
    """Follows the last piece of an answer."""

    reason: Literal["stop", "length", "tool_calls"]
    tokens: int


@dataclass(frozen=True)
class Scored:
    """Comes before the pieces that a token completes, where log-probabilities are asked for."""

    token: str
    log_prob: float
    likeliest: list[tuple[str, float]]


Answer = AsyncGenerator[Piece | Scored | End]


class Answerer:
    """Encodes prompts as training did, and answers them."""

    def __init__(self, trained: TrainedRun) -> None:
        self.trained = trained
        self._tokenizer = trained.tokenizer
        self._end_ids = trained.record.vocabulary.end_ids
        self._learned_raw_text = read_manifest(trained.run.data)["prompts"]["is_text"]
        self._encoder = trained.encoder()
        self._template, reads_calls = response_template(self._encoder, self._end_ids)
        if trained.record.data.has_tools and not reads_calls:
            message = "this model's form of tool calls is not known, so they are served as text"
            print_findings([warning("tool_calls", message, "give its tokenizer a response_template")])
        self._engine = Engine(trained.generator("tuned", trained.load("tuned")))

    def check(self, request: Request) -> None:
        """Refuses what only the model's vocabulary shows to be wrong."""
        self._check_tokens("logit_bias", [int(token) for token in request.logit_bias])

    def encode_messages(self, field: str, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[int]:
        """Returns the tokens of a conversation, which the request gave in `field`."""
        trained = self.trained
        prompt = {"messages": messages, "tools": tools}
        try:
            return encode_prompt(self._tokenizer, trained.run.data, trained.config, prompt)
        except Refusal as refusal:
            raise BadRequest(field, f"{refusal}; {refusal.findings[0].fix}") from None

    def encode_text(self, prompt: str | list[int]) -> list[int]:
        """Returns the tokens of a prompt that is to be continued as it is, without a chat template."""
        if not prompt:
            raise BadRequest("prompt", "it is empty")
        if isinstance(prompt, str) and self._learned_raw_text:
            return self.encode_messages("prompt", [{"role": "user", "content": prompt}], [])
        ids: list[int] = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        self._check_tokens("prompt", ids)
        positions = self.trained.record.shape.max_positions
        if positions and len(ids) >= positions:
            raise BadRequest("prompt", f"it has {len(ids):,} tokens, and the model has {positions:,} positions")
        return ids

    def continue_text(self, request: Request, prompt: list[int], max_tokens: int, choice: int) -> Answer:
        """Returns one continuation of a plain prompt. Each `choice` has a seed of its own."""
        is_separate = self.trained.record.shape.encoder_decoder
        reader = PlainReader(self._tokenizer, self._end_ids, [] if is_separate else prompt)
        stops = StopFilter(request.stop, strip=False)
        return self._answer(request, prompt, request.sampling(max_tokens), choice, reader, stops)

    def reply(self, request: ConversationRequest, prompt: list[int], max_tokens: int | None, choice: int) -> Answer:
        """Returns one reply to a conversation. Where no tool is offered, a call stays text."""
        tools = request.offered_tools
        fields = {name: form for name, form in self._template["fields"].items() if tools or name != "tool_calls"}
        reader = ChatReader(self._tokenizer, self._end_ids, self._template | {"fields": fields}, prompt, tools)
        grammar = grammar_for(request, prompt, self._encoder, self._end_ids)
        if not grammar and any(function.get("strict") for function in request.callable_functions):
            raise BadRequest(
                "tools", "arguments are held to their schema only where tool_choice demands a call; set strict to false"
            )
        sampling = replace(request.sampling(max_tokens or self.trained.longest_answer), grammar=grammar)
        stops = StopFilter(request.stop, strip=True)
        return self._answer(request, prompt, sampling, choice, reader, stops, not request.parallel_tool_calls)

    async def _answer(
        self,
        request: Request,
        prompt: list[int],
        sampling: generator.Sampling,
        choice: int,
        reader: Reader,
        stops: StopFilter,
        one_call_only: bool = False,
    ) -> Answer:
        asked = generator.Request(prompt, _seed_of(request.seed, choice))
        count = 0
        has_called = False
        has_ended = False
        async with aclosing(self._engine.tokens(asked, sampling)) as tokens:
            async for token in tokens:
                count += 1
                if request.alternatives is not None and token.id not in self._end_ids:
                    yield self._scored(token)
                for piece in _up_to_stop(reader.feed(token.id), stops):
                    has_called = has_called or isinstance(piece, ToolCall)
                    yield piece
                has_ended = token.id in self._end_ids or stops.has_stopped or (has_called and one_call_only)
                if has_ended:
                    break
        for piece in _up_to_stop(reader.finish(), stops):
            has_called = has_called or isinstance(piece, ToolCall)
            yield piece
        if rest := stops.finish():
            yield Text(rest)
        if not (has_ended or stops.has_stopped):
            yield End("length", count)
        else:
            yield End("tool_calls" if has_called else "stop", count)

    def _scored(self, token: Token) -> Scored:
        decode = self._tokenizer.decode
        likeliest = [(decode([other]), max(log_prob, LOWEST_LOG_PROB)) for other, log_prob in token.likeliest.items()]
        return Scored(decode([token.id]), token.log_prob, likeliest)

    def _check_tokens(self, field: str, ids: list[int]) -> None:
        size = len(self._tokenizer)
        for token in ids:
            if not 0 <= token < size:
                raise BadRequest(field, f"there is no token {token}; the model's are 0 to {size - 1}")


def _up_to_stop(pieces: list[Piece], stops: StopFilter) -> list[Piece]:
    """Returns the pieces that come before a stop sequence. Reasoning and a call's arguments are not searched."""
    kept: list[Piece] = []
    for piece in pieces:
        if stops.has_stopped:
            break
        if not isinstance(piece, Text):
            kept.append(piece)
        elif text := stops.feed(piece.text):
            kept.append(Text(text))
    return kept


def _seed_of(seed: int | None, choice: int) -> int:
    """Mixes a request's seed with a choice's number, so that no two of them draw alike."""
    if seed is None:
        return random.getrandbits(32)
    return xxhash.xxh32_intdigest(f"{seed}/{choice}".encode())
