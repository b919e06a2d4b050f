"""The web server: its routes, its key, and errors in the form that OpenAI's clients show."""

import hmac
import json
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.responses import Response as HttpResponse
from starlette.exceptions import HTTPException

from ftlaunch.common.system import on_stop_signals
from ftlaunch.common.terminal import print_findings, say_labelled
from ftlaunch.failures.diagnosis import refusal_from
from ftlaunch.inference.models import TrainedRun
from ftlaunch.serving.answering import Answerer
from ftlaunch.serving.completions import ChatCompletion, TextCompletion
from ftlaunch.serving.requests import BadRequest, ChatRequest, CompletionRequest, Request, ResponseRequest
from ftlaunch.serving.responses import Response

Reply = ChatCompletion | TextCompletion | Response
ENDPOINTS: dict[str, tuple[type[Request], Callable[[Answerer, Any, str], Reply]]] = {
    "/chat/completions": (ChatRequest, ChatCompletion),
    "/completions": (CompletionRequest, TextCompletion),
    "/responses": (ResponseRequest, Response),
}
LOST_DEVICE = ("cuda_fault", "gpu_lost")
"""After these, the process can no longer use its GPU."""
SECONDS_TO_FINISH = 10
"""How long open requests may take after Ctrl-C."""


class Server:
    """Serves one run's model, under any name: clients often cannot choose the one that they send."""

    def __init__(self, trained: TrainedRun, api_key: str | None) -> None:
        self._answerer = Answerer(trained)
        self._api_key = api_key
        self._model = trained.name
        self._started = int(time.time())
        self._has_lost_device = False
        config = uvicorn.Config(self._app(), log_level="warning", timeout_graceful_shutdown=SECONDS_TO_FINISH)
        self._uvicorn = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> bool:
        """Serves until a signal stops it. Returns False if the GPU has failed instead."""
        on_stop_signals(lambda *_: self._stop())  # uvicorn repeats the signal when it has stopped.
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        say_labelled("serving", f"http://{address}:{port}/v1, under any model name; Ctrl-C stops it")
        self._uvicorn.run([listener])
        return not self._has_lost_device

    def _stop(self) -> None:
        self._uvicorn.should_exit = True

    def _app(self) -> FastAPI:
        api = APIRouter(prefix="/v1", dependencies=[Depends(self._check_key)])
        for path, (request_type, reply_type) in ENDPOINTS.items():
            api.post(path)(self._endpoint(request_type, reply_type))
        api.get("/models")(lambda: {"object": "list", "data": [self._description()]})
        api.get("/models/{name:path}")(self._description)
        app = FastAPI(openapi_url=None)
        app.include_router(api)
        app.get("/health")(lambda: {"status": "ok"})
        app.add_exception_handler(BadRequest, _refused)
        app.add_exception_handler(HTTPException, _refused)
        return app

    def _description(self) -> dict[str, Any]:
        return {"id": self._model, "object": "model", "created": self._started, "owned_by": "ftlaunch"}

    def _check_key(self, http: HttpRequest) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), (self._api_key or "").encode())
        if self._api_key and not is_right:
            raise HTTPException(401, "the API key is missing or wrong")

    def _endpoint(
        self, request_type: type[Request], reply_type: Callable[[Answerer, Any, str], Reply]
    ) -> Callable[[HttpRequest], Awaitable[HttpResponse]]:
        async def answer(http: HttpRequest) -> HttpResponse:
            request = request_type.read(await _json_of(http))
            self._answerer.check(request)
            reply = reply_type(self._answerer, request, self._model)
            if request.stream:
                return StreamingResponse(self._streamed(reply), media_type="text/event-stream")
            return await self._whole(reply, http)

        return answer

    async def _whole(self, reply: Reply, http: HttpRequest) -> HttpResponse:
        try:
            async with aclosing(reply.events()) as events:
                async for _ in events:
                    if await http.is_disconnected():
                        return HttpResponse()
        except Exception as problem:
            return JSONResponse(self._failed(problem), 500)
        return JSONResponse(reply.whole())

    async def _streamed(self, reply: Reply) -> AsyncIterator[str]:
        try:
            async with aclosing(reply.events()) as events:
                async for event in events:
                    name = f"event: {event['type']}\n" if "type" in event else ""
                    yield f"{name}data: {json.dumps(event)}\n\n"
        except Exception as problem:
            yield f"data: {json.dumps(self._failed(problem))}\n\n"
        if not isinstance(reply, Response):
            yield "data: [DONE]\n\n"

    def _failed(self, problem: Exception) -> dict[str, Any]:
        """Reports why the model gave no answer, and returns the error for the client."""
        refusal = refusal_from(problem)
        print_findings(refusal.findings)
        if refusal.findings[0].code in LOST_DEVICE:
            self._has_lost_device = True
            self._stop()
        return _error(str(refusal), "server_error")


async def _json_of(http: HttpRequest) -> Any:
    try:
        body = await http.json()
        json.dumps(body, ensure_ascii=False).encode()  # JSON can spell half a surrogate pair, which is no text.
    except (ValueError, RecursionError) as problem:
        raise BadRequest(None, f"the request is not valid JSON: {problem}") from None
    return body


def _refused(_http: HttpRequest, problem: Exception) -> JSONResponse:
    if isinstance(problem, HTTPException):
        return JSONResponse(_error(problem.detail, "invalid_request_error"), problem.status_code)
    field = problem.field if isinstance(problem, BadRequest) else None
    return JSONResponse(_error(str(problem), "invalid_request_error", field), 400)


def _error(message: str, kind: str, field: str | None = None) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": field, "code": None}}
