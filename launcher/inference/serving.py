"""transformers' own server, with a run's model, its prompts and its form of answers put in.

This reaches below the public API of `transformers.cli.serving`; `tests/inference/test_serving.py` covers each hook.
"""

import ipaddress
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import uvicorn
from fastapi import HTTPException
from fastapi.responses import JSONResponse
from transformers import GenerationConfig, PreTrainedConfig
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState, response_events_to_chunks

from ftlaunch.common.system import on_stop_signals
from ftlaunch.common.terminal import print_findings, say_labelled
from ftlaunch.config.schema import Config
from ftlaunch.data.images.processor import image_inputs
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.findings import Refusal, refuse, warning
from ftlaunch.inference.answers import to_text
from ftlaunch.inference.models import TrainedRun
from ftlaunch.inference.responses import response_template
from ftlaunch.model.generation import can_cache
from ftlaunch.run.folder import RunFolder

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")
ROOM = "ftlaunch_room"
"""In a request's body: how many positions its prompt leaves."""
MALFORMED = (ValueError, RuntimeError, AttributeError, KeyError, TypeError)
Event = dict[str, Any]


@dataclass
class _Loader:
    """In place of transformers' `ModelLoader`. A copy of it loads the weights, in the server's model process."""

    run: RunFolder
    config: Config
    step: int | None

    def load_model_and_processor(self, _name: str, on_progress: Any = None) -> tuple[Any, Any]:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches this process too, and the server ends it.
        trained = TrainedRun.open(self.run, self.config, self.step)
        model = trained.load("tuned")
        model.generation_config.use_cache = can_cache(model)
        return model, trained.tokenizer

    def load_config(self, _name: str) -> tuple[Any, Any]:
        record = self.run.record()
        config = PreTrainedConfig(max_position_embeddings=record.shape.max_positions)  # The server reads no more.
        return config, GenerationConfig(eos_token_id=record.vocabulary.end_ids)

    def load_processor(self, _name: str) -> Any:
        trained = TrainedRun.open(self.run, self.config, self.step)
        tokenizer = trained.tokenizer
        tokenizer.response_template, reads_calls = response_template(trained)
        tokenizer.parse_response = partial(_parsed_or_plain, trained, tokenizer.parse_response)
        if trained.record.data.has_tools and not reads_calls:
            message = "this model's form of tool calls is not known, so they are served as text"
            print_findings([warning("tool_calls", message, "give its tokenizer a response_template")])
        return tokenizer


def _parsed_or_plain(trained: TrainedRun, parse: Any, ids: list[int], *template: Any, **options: Any) -> Any:
    """A malformed call is the model's answer, and not the client's mistake."""
    try:
        message = parse(ids, *template, **options)
        if all({"name", "arguments"} <= call["function"].keys() for call in message.get("tool_calls") or []):
            return message
    except MALFORMED:
        pass
    return {"content": to_text(trained.tokenizer, trained.record, ids).strip()}


class _StreamedOrPlain:
    """The same for a stream: what the parser cannot read comes as text at the end."""

    def __init__(self, trained: TrainedRun, parser: Any) -> None:
        self._trained, self._parser, self.initial_events = trained, parser, parser.initial_events
        self._unsent: list[int] = []
        self._has_failed = False

    def feed(self, ids: list[int]) -> list[Event]:
        self._unsent += ids
        return self._events(lambda: self._parser.feed(ids))

    def finalize(self) -> tuple[None, list[Event]]:
        events = self._events(lambda: self._parser.finalize()[1])
        if self._has_failed:
            text = to_text(self._trained.tokenizer, self._trained.record, self._unsent)
            events = [{"type": "region_chunk", "field": "content", "text": text}]
        return None, events

    def _events(self, parse: Callable[[], list[Event]]) -> list[Event]:
        if not self._has_failed:
            try:
                if response_events_to_chunks(events := parse()):
                    self._unsent.clear()
                return events
            except MALFORMED:
                self._has_failed = True
        return []


class _OneModel(ModelManager):  # type: ignore[misc]
    def __init__(self, trained: TrainedRun, state: GenerationState) -> None:
        super().__init__(
            _Loader(trained.run, trained.config, trained.checkpoint), state, force_model=str(trained.run.path)
        )
        engine = self.get_engine(None)
        stream = engine.generate_streaming

        def generate_streaming(*request: Any, response_parser: Any = None) -> Any:
            return stream(*request, response_parser=response_parser and _StreamedOrPlain(trained, response_parser))

        engine.generate_streaming = generate_streaming

    def get_engine(self, model: str | None) -> Any:
        """Clients often cannot choose the name that they send."""
        return super().get_engine(None)


class _AsTrained:
    """For each of transformers' handlers."""

    def __init__(self, trained: TrainedRun, **options: Any) -> None:
        super().__init__(**options)
        self._trained = trained

    def render_messages(self, _engine: Any, messages: Any, body: dict[str, Any]) -> dict[str, torch.Tensor]:
        trained = self._trained
        prompt = {"messages": messages, "tools": None if body.get("tool_choice") == "none" else body.get("tools")}
        try:
            encoded = encode_prompt(trained.tokenizer, trained.run.data, trained.config, prompt)
        except Refusal as refusal:
            raise ValueError(str(refusal)) from None  # The server answers it with status 400.
        ids = torch.tensor([encoded])
        if positions := trained.record.shape.max_positions:
            body[ROOM] = positions - ids.shape[1]
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | image_inputs([encoded], ids)

    def _build_generation_kwargs(self, body: dict[str, Any], defaults: Any) -> dict[str, Any]:
        if "generation_config" in body:  # It would pass any argument to `generate`.
            raise ValueError("generation_config is not taken; use temperature, top_p, max_tokens, stop and seed")
        settings: dict[str, Any] = super()._build_generation_kwargs(body, defaults)  # type: ignore[misc]
        settings["do_sample"] = bool(settings["temperature"])
        settings["top_k"] = (settings["top_k"] or 0) if settings["do_sample"] else None
        settings["max_new_tokens"] = min(settings["max_new_tokens"], body.get(ROOM, settings["max_new_tokens"]))
        return settings


class _Chat(_AsTrained, ChatCompletionHandler):  # type: ignore[misc]
    def _validate_request(self, body: dict[str, Any]) -> None:
        super()._validate_request(body)
        if "messages" not in body:
            raise ValueError("the request has no messages")


class _Completions(_AsTrained, CompletionHandler):  # type: ignore[misc]
    pass


class _Responses(_AsTrained, ResponseHandler):  # type: ignore[misc]
    pass


def _as_openai_error(_request: Any, problem: Exception) -> JSONResponse:
    """OpenAI's clients show no message that comes in another form."""
    status, message = (problem.status_code, problem.detail) if isinstance(problem, HTTPException) else (400, problem)
    return JSONResponse({"error": {"message": str(message), "type": "invalid_request_error"}}, status)


def serve(trained: TrainedRun, listener: socket.socket) -> bool:
    """Serves until a signal stops it. Returns False if the model's process has died instead."""
    state = GenerationState()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    say_labelled("loading", str(trained.run.path))
    try:
        manager = _OneModel(trained, state)
    except RuntimeError as problem:
        raise refuse("model", f"the model did not load: {problem}", "see what `ftlaunch generate` says") from None
    chat, completions, responses = (
        kind(trained, model_manager=manager, generation_state=state) for kind in (_Chat, _Completions, _Responses)
    )
    app = build_server(manager, chat, completions, responses, None, None)
    for kind in (ValueError, HTTPException):
        app.add_exception_handler(kind, _as_openai_error)
    # The others would let any client load or unload models.
    app.router.routes = [route for route in app.router.routes if route.path in ROUTES]

    async def stop_with_the_model() -> None:
        server.should_exit |= manager.is_dead

    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", callback_notify=stop_with_the_model, timeout_notify=5)
    )
    on_stop_signals(lambda *_: setattr(server, "should_exit", True))  # uvicorn repeats the signal when it has stopped.
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback:
        print_findings([warning("serve", "other machines can connect, and need no key", "put a proxy in front of it")])
    say_labelled(
        "serving", f"http://{f'[{host}]' if ':' in host else host}:{port}/v1, under any model name; Ctrl-C stops it"
    )
    server.run([listener])
    return not manager.is_dead
