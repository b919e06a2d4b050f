"""`/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from ftlaunch.serving.answering import Answerer, End, Scored
from ftlaunch.serving.pieces import Piece, Reasoning, Text, ToolCall
from ftlaunch.serving.requests import ResponseRequest

Json = dict[str, Any]


class Response:
    """The reply to one request. `events` yields its stream, after which `whole` gives all of it at once."""

    def __init__(self, answerer: Answerer, request: ResponseRequest, model: str) -> None:
        self._prompt = answerer.encode_messages("input", request.messages, request.offered_tools)
        self._answer = answerer.reply(request, self._prompt, request.max_output_tokens, choice=0)
        self._numbers = itertools.count()
        self._open: Text | Reasoning | None = None
        """All the text so far of the item that is being written."""
        self._item_id = ""
        repeated = {"tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "metadata"}
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **request.model_dump(include=repeated),
        }

    async def events(self) -> AsyncGenerator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)
        async with aclosing(self._answer):
            async for piece in self._answer:
                assert not isinstance(piece, Scored)  # This endpoint refuses to give log-probabilities.
                for event in self._events_for(piece):
                    yield event

    def whole(self) -> Json:
        return self._response

    def _events_for(self, piece: Piece | End) -> Iterator[Json]:
        if self._open and type(piece) is not type(self._open):
            yield from self._close_text(self._open)
        if isinstance(piece, End):
            yield self._end(piece)
        elif isinstance(piece, ToolCall):
            yield from self._call(piece)
        else:
            yield from self._add_text(piece)

    def _add_text(self, piece: Text | Reasoning) -> Iterator[Json]:
        if not self._open:
            self._open = type(piece)("")
            self._item_id = f"item_{uuid.uuid4().hex}"
            yield self._item_event("output_item.added", item=self._text_item(self._open, "in_progress", []))
            yield self._item_event("content_part.added", content_index=0, part=_part(self._open))
        self._open = type(piece)(self._open.text + piece.text)
        yield self._item_event(f"{_part(piece)['type']}.delta", content_index=0, delta=piece.text, logprobs=[])

    def _close_text(self, whole: Text | Reasoning) -> Iterator[Json]:
        part = _part(whole)
        yield self._item_event(f"{part['type']}.done", content_index=0, text=whole.text, logprobs=[])
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._finish_item(self._text_item(whole, "completed", [part]))
        self._open = None

    def _text_item(self, piece: Text | Reasoning, status: str, content: list[Json]) -> Json:
        kind = (
            {"type": "message", "role": "assistant"}
            if isinstance(piece, Text)
            else {"type": "reasoning", "summary": []}
        )
        return {"id": self._item_id, **kind, "status": status, "content": content}

    def _call(self, call: ToolCall) -> Iterator[Json]:
        self._item_id = f"item_{uuid.uuid4().hex}"
        item = {"id": self._item_id, "type": "function_call", "call_id": call.id, "name": call.name}
        yield self._item_event("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        yield self._item_event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield self._finish_item(item | {"arguments": call.arguments, "status": "completed"})

    def _finish_item(self, item: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._response["output"].append(item)
        return event

    def _end(self, end: End) -> Json:
        self._response["status"] = "completed"
        if end.reason == "length":
            self._response["status"] = "incomplete"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["usage"] = {
            "input_tokens": len(self._prompt),
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": end.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": len(self._prompt) + end.tokens,
        }
        return self._event(self._response["status"], response=self._response)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._item_id, output_index=len(self._response["output"]), **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _part(piece: Text | Reasoning) -> Json:
    if isinstance(piece, Text):
        return {"type": "output_text", "text": piece.text, "annotations": []}
    return {"type": "reasoning_text", "text": piece.text}
