"""A stand-in for `vllm serve`, for Llama models in fp32. `test_vllm_api.py` holds it and the real one to one contract.

It computes with numpy alone, so it starts at once. `STAND_IN=stale` makes it accept new weights and keep the old.
"""

import argparse
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file


def log_softmax(scores):
    shifted = scores - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def read_weights(folder):
    weights = load_file(Path(folder) / "model.safetensors")
    return {"lm_head.weight": weights["model.embed_tokens.weight"]} | weights


def with_adapter(weights, folder):
    settings = json.loads((Path(folder) / "adapter_config.json").read_text())
    adapter = load_file(Path(folder) / "adapter_model.safetensors")
    merged = dict(weights)
    for key, down in adapter.items():
        layer, _, kind = key.removeprefix("base_model.model.").partition(".lora_")
        if kind in ("A.weight", "embedding_A"):
            change = adapter[key.replace("_A", "_B")] @ down * settings["lora_alpha"] / settings["r"]
            merged[f"{layer}.weight"] = weights[f"{layer}.weight"] + (change.T if kind == "embedding_A" else change)
    return merged


def next_scores(weights, config, sequence, cache):
    """`cache` has each layer's keys and values for the beginning of the sequence, and gets those of the rest."""
    size = config["head_dim"]
    start = cache[0][0].shape[1] if cache else 0
    tokens = sequence[start:]
    angles = np.arange(start, len(sequence))[:, None] / config["rope_parameters"]["rope_theta"] ** (
        np.arange(0, size, 2) / size
    )
    angles = np.tile(angles, 2)

    def norm(hidden, name):
        return (
            hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def linear(hidden, name):
        return hidden @ weights[f"{name}.weight"].T

    def heads(hidden, name):
        each = linear(hidden, name).reshape(len(tokens), -1, size).transpose(1, 0, 2)
        return each.repeat(config["num_attention_heads"] // len(each), 0)

    def rotated(each):
        first, second = np.split(each, 2, -1)
        return each * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

    hidden = weights["model.embed_tokens.weight"][tokens]
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        normed = norm(hidden, f"{layer}.input_layernorm")
        queries, keys, values = (heads(normed, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        new = rotated(keys), values
        keys, values = cache[number] = np.concatenate([cache[number], new], 2) if start else new
        scores = rotated(queries) @ keys.transpose(0, 2, 1) / np.sqrt(size)
        attended = np.exp(log_softmax(np.where(np.tri(len(tokens), len(sequence), start), scores, -np.inf))) @ values
        hidden = hidden + linear(attended.transpose(1, 0, 2).reshape(len(tokens), -1), f"{layer}.self_attn.o_proj")
        normed = norm(hidden, f"{layer}.post_attention_layernorm")
        gate = linear(normed, f"{layer}.mlp.gate_proj")
        gated = gate / (1 + np.exp(-gate)) * linear(normed, f"{layer}.mlp.up_proj")
        hidden = hidden + linear(gated, f"{layer}.mlp.down_proj")
    return linear(norm(hidden[-1], "model.norm"), "lm_head")


class Engine:
    def __init__(self, options):
        self.options = options
        self.config = json.loads((Path(options.model) / "config.json").read_text())
        self.weights = read_weights(options.model)
        self.adapters = {}
        self.tokens_done = 0
        self.lock = threading.Lock()
        self.is_stale = os.getenv("STAND_IN") == "stale"

    def answer(self, path, body):
        """Returns a status, and JSON or text."""
        takes_adapters = self.options.enable_lora and os.getenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
        if path in ("/health", "/metrics"):
            return 200, f'vllm:generation_tokens_total{{engine="0"}} {self.tokens_done}.0'
        if path == "/v1/models":
            base = {"id": self.options.model, "root": self.options.model, "max_model_len": self.options.max_model_len}
            return 200, {"data": [base, *({"id": name, "root": root} for name, (root, _) in self.adapters.items())]}
        if path == "/v1/completions":
            with self.lock:
                return self.complete(body)
        if path == "/v1/load_lora_adapter" and takes_adapters:
            merged = self.weights if self.is_stale else with_adapter(self.weights, body["lora_path"])
            self.adapters[body["lora_name"]] = body["lora_path"], merged
        elif path == "/v1/unload_lora_adapter" and takes_adapters:
            del self.adapters[body["lora_name"]]
        elif path == "/collective_rpc" and os.getenv("VLLM_SERVER_DEV_MODE"):
            self.weights = self.weights if self.is_stale else read_weights(body["kwargs"]["weights_path"])
        else:
            return 404, {"detail": "Not Found"}
        return 200, "Success"

    def complete(self, body):
        if body["model"] and body["model"] not in self.adapters:
            return 404, {"error": {"message": f"The model `{body['model']}` does not exist."}}
        if len(body["prompt"]) >= self.options.max_model_len:
            return 400, {"error": {"message": "This model's maximum context length is exceeded."}}
        weights = self.adapters[body["model"]][1] if body["model"] else self.weights
        draws = np.random.default_rng(body["seed"])
        tokens = []
        log_probs = []
        cache = {}
        has_ended = False
        while len(tokens) < body["max_tokens"] and not has_ended:
            scores = log_softmax(next_scores(weights, self.config, body["prompt"] + tokens, cache))
            biased = scores.copy()
            for token, bias in (body["logit_bias"] or {}).items():
                biased[int(token)] += bias
            tokens.append(int((biased + body["temperature"] * draws.gumbel(size=len(scores))).argmax()))
            log_probs.append(float(scores[tokens[-1]]))
            has_ended = tokens[-1] in body["stop_token_ids"]
            self.tokens_done += 1
        choice = {"token_ids": tokens, "logprobs": {"token_logprobs": log_probs}}
        return 200, {"choices": [choice | {"finish_reason": "stop" if has_ended else "length"}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, answer = self.server.engine.answer(self.path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--enable-lora", action="store_true")
    options = parser.parse_known_args()[0]
    with Server((options.host, options.port), Handler) as server:
        server.engine = Engine(options)
        server.serve_forever()
