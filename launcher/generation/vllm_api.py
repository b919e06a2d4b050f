"""The requests that ftlaunch makes of a vLLM server, over HTTP and with token ids."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from ftlaunch.findings import refuse
from ftlaunch.generation.generator import Completion, Request, Sampling
from ftlaunch.model.vocabulary import Vocabulary

ASKING_SECONDS = 5
LOADING_SECONDS = 1800
MOST_BIASED_TOKENS = 1024
LOWEST_BIAS = -100
COUNTERS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\S* (\S+)", re.MULTILINE)
ADAPTER_PREFIX = "ftlaunch-"


class Unavailable(Exception):
    """The server is down or has lost its weights. The request may be made again."""


@dataclass(frozen=True)
class Weights:
    """One version of the trained weights, in a folder that the server can read."""

    folder: Path
    is_adapter: bool

    @property
    def name(self) -> str:
        return ADAPTER_PREFIX + self.folder.name


class VllmApi:
    def __init__(self, url: str) -> None:
        self.url = url
        key = os.environ.get("VLLM_API_KEY")
        self._client = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # vLLM closes idle ones after 5 s.
            trust_env=False,  # A cluster's proxy is for the internet.
        )

    def is_healthy(self) -> bool:
        try:
            return self._client.get("/health", timeout=ASKING_SECONDS).is_success
        except httpx.TransportError:
            return False

    def tokens_done(self) -> float | None:
        """Returns a number that grows while the server works, for whomever; None if it does not say."""
        try:
            return sum(map(float, COUNTERS.findall(self._request("/metrics", None, ASKING_SECONDS).text)))
        except Unavailable:
            return None

    def models(self) -> list[dict[str, Any]]:
        """Returns the model that it serves, and then its adapters."""
        return list(self._request("/v1/models", None, ASKING_SECONDS).json()["data"])

    def load(self, weights: Weights, seconds: float) -> None:
        """Gives the server these weights, and takes this run's earlier adapters from it."""
        if not weights.is_adapter:
            reloading = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}}
            self._request("/collective_rpc", reloading, max(seconds, LOADING_SECONDS))
            return
        present = {each["id"]: Path(each.get("root") or "") for each in self.models()}
        if weights.name not in present:
            self._request(
                "/v1/load_lora_adapter", {"lora_name": weights.name, "lora_path": str(weights.folder)}, seconds
            )
        for name, folder in present.items():
            if name != weights.name and folder.parent == weights.folder.parent:
                self._request("/v1/unload_lora_adapter", {"lora_name": name}, seconds)

    def complete(self, weights: Weights, request: Request, sampling: Sampling, vocabulary: Vocabulary) -> Completion:
        """Samples one completion. Its log-probabilities are at temperature 1. It waits for as long as that takes."""
        suppressed = dict.fromkeys(
            vocabulary.suppressed_ids[: MOST_BIASED_TOKENS - len(sampling.logit_bias)], LOWEST_BIAS
        )
        body = {
            "model": weights.name if weights.is_adapter else None,
            "prompt": list(request.prompt),
            "seed": request.seed,
            "max_tokens": sampling.max_new_tokens,
            # Each is given, or vLLM would take the model's own.
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p or 0.0,
            "repetition_penalty": sampling.repetition_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "logit_bias": (sampling.logit_bias | suppressed) or None,
            "stop_token_ids": vocabulary.end_ids,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": weights.name,  # Keys and values of other weights must not serve again.
        }
        (choice,) = self._request("/v1/completions", body, None).json()["choices"]
        tokens = choice["token_ids"]
        if choice["finish_reason"] not in ("stop", "length") or not tokens:
            raise Unavailable(f"it ended a request with {choice['finish_reason']!r}")
        return Completion(tokens, tokens[-1] in vocabulary.end_ids, choice["logprobs"]["token_logprobs"])

    def _request(self, path: str, body: dict[str, Any] | None, seconds: float | None) -> httpx.Response:
        try:
            response = self._client.request("GET" if body is None else "POST", path, json=body, timeout=seconds)
        except httpx.TransportError as problem:
            raise Unavailable(f"{type(problem).__name__}: {problem}") from None
        answer = f"it answered {path} with {response.status_code}: {response.text[:300]}"
        has_lost_adapter = response.status_code == httpx.codes.NOT_FOUND and path == "/v1/completions"
        if response.is_server_error or has_lost_adapter:
            raise Unavailable(answer)
        if response.is_error:
            fix = "a server of your own needs the options in docs/generation.md; or use generation.engine=builtin"
            raise refuse("engine", f"vLLM refuses: {answer}", fix)
        return response
