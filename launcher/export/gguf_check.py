"""Asks a GGUF file in llama.cpp as a user would, and has the merged model judge each token of the answers."""

import json
import secrets
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch

from ftlaunch.common.system import free_port
from ftlaunch.data.chat.parts import read_tools
from ftlaunch.data.detection import TOOLS
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.data.rows import BadRow, plain_name
from ftlaunch.data.store import Examples, Row
from ftlaunch.evaluation.turns import learned_answers
from ftlaunch.export.check import Reference, Verdict
from ftlaunch.export.llama_cpp import reason_in
from ftlaunch.findings import Finding, Refusal, refuse, warning
from ftlaunch.inference.models import TrainedRun

TEXT_TOKENS = 4
"""Raw text is continued from so many."""
PROMPTS = 8
ANSWER_TOKENS = 64
PATIENCE_SECONDS = 1200
LARGEST_SHORTFALL = 0.1
"""By how much the log-probability of llama.cpp's tokens may lie below the likeliest ones', on average. Rounding only
turns near ties, after which two answers differ for good, so equal text cannot be the test."""
STARTS = 5
LAST_WORDS = "exiting due to"
"""On a busy machine llama.cpp can exit before its logging thread has written why. It is then started again."""
LIKELIEST_TOKENS = 40
PLAIN = {"temperature": 0, "repeat_penalty": 1, "cache_prompt": True}
NEWER = "a newer llama.cpp may help"


@dataclass(frozen=True)
class GgufCheck:
    prompts: int
    same: int
    """The answers that are the tuned model's, token for token."""
    stopped: int
    verdict: Verdict
    findings: list[Finding]


class _Server:
    def __init__(self) -> None:
        self.port = free_port()
        self.key = secrets.token_hex()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, route: str, **body: Any) -> Any:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/{route}", data, headers)
        with self._opener.open(request, timeout=PATIENCE_SECONDS) as response:
            return json.load(response)

    def comes_up(self, process: subprocess.Popen[bytes]) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                return bool(self.ask("health"))
            time.sleep(0.1)
        return False


@contextmanager
def _serving(program: str, file: Path, context: int) -> Iterator[_Server]:
    server = _Server()
    options = {"--model": file, "--host": "127.0.0.1", "--port": server.port, "--api-key": server.key}
    options |= {"--ctx-size": context, "--parallel": 1, "--threads": torch.get_num_threads()}
    command = [program, "--jinja", *(str(word) for pair in options.items() for word in pair)]
    for _ in range(STARTS):
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
        ):
            try:
                if came_up := server.comes_up(process):
                    with suppress(OSError):
                        yield server
                        return
            finally:
                process.kill()
            log.seek(0)
            said = log.read()
        if came_up or process.returncode != 1 or LAST_WORDS in said:
            break
    raise refuse("export", f"llama.cpp cannot run the GGUF file: {reason_in(said)}", f"nothing was written; {NEWER}")


def _rows(trained: TrainedRun) -> list[Row]:
    """Held-out ones. Failing those, training's, of which only the tokens are kept."""
    if len(examples := Examples(trained.run.data, "eval")):
        return [examples.row(number) for number in range(min(PROMPTS, len(examples)))]
    examples = Examples(trained.run.data, "train")
    rows = []
    for example in (examples[number] for number in range(min(PROMPTS, len(examples)))):
        prompt, _ = next(learned_answers(example, False), (example.input_ids, []))
        rows.append(Row([], None, example.input_ids[: max(len(prompt), TEXT_TOKENS)], {}))
    return rows


def _own_prompt(server: _Server, trained: TrainedRun, row: Row) -> list[int]:
    """The tokens that llama.cpp makes of the row's messages, with the file's chat template and tokenizer."""
    asked: dict[str, Any] = {"messages": row.messages}
    try:
        if tools := next((read_tools(cell) for name, cell in row.columns.items() if plain_name(name) in TOOLS), None):
            asked["tools"] = tools
        if (
            not row.messages
            or encode_prompt(trained.tokenizer, trained.run.data, trained.config, asked) != row.prompt_ids
        ):
            return row.prompt_ids  # It is raw text, or training had to cut it.
    except (BadRow, Refusal):
        return row.prompt_ids
    text = server.ask("apply-template", **asked)["prompt"]
    return list(server.ask("tokenize", content=text, add_special=True)["tokens"])


def _prompts(server: _Server, trained: TrainedRun, rows: list[Row], findings: list[Finding]) -> list[list[int]]:
    """llama.cpp's own, where it can make them."""
    trained_on = [row.prompt_ids for row in rows]
    try:
        own = [_own_prompt(server, trained, row) for row in rows]
    except urllib.error.HTTPError as problem:
        message = f"llama.cpp cannot use the chat template: {problem.read().decode(errors='replace')[:200]}"
        findings.append(warning("gguf", message, "send it prompts that are already formatted, or use the Modelfile"))
        return trained_on
    for theirs, ours in zip(own, trained_on, strict=True):
        if theirs != ours and not findings:
            start = len(commonprefix([theirs, ours]))  # noqa: RUF071 - these are no paths
            found, wanted = (trained.tokenizer.convert_ids_to_tokens(ids[start : start + 4]) for ids in (theirs, ours))
            findings.append(warning("gguf", f"llama.cpp's prompt has the tokens {found} where training's has {wanted}"))
    return own


@torch.no_grad()
def _shortfalls(model: Any, prompt: list[int], answer: list[int]) -> list[float]:
    logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0, -len(answer) :].float()
    return list((logits.amax(1) - logits[range(len(answer)), answer]).tolist())


def _judge(server: _Server, reference: Reference) -> Verdict:
    """Compares llama.cpp's predictions of its likeliest tokens with the tuned and the original model's."""
    tokens = []
    log_probs = []
    for probe in reference.probes:
        for place in probe.places:
            answer = server.ask(
                "completion", prompt=probe.ids[: place + 1], n_predict=1, n_probs=LIKELIEST_TOKENS, **PLAIN
            )
            likeliest = answer["completion_probabilities"][0]["top_logprobs"]
            tokens.append([each["id"] for each in likeliest])
            log_probs.append([each["logprob"] for each in likeliest])
    return reference.judge(torch.tensor(log_probs), torch.tensor(tokens))


def check_gguf(
    trained: TrainedRun, merged: Any, reference: Reference, server_program: str, file: Path, is_quantized: bool
) -> GgufCheck:
    """Refuses a file that llama.cpp cannot run or answers otherwise with, and warns of one that has lost the tuning."""
    rows = _rows(trained)
    findings = list[Finding]()
    end_ids = trained.record.vocabulary.end_ids
    positions = trained.record.shape.max_positions or 2**31
    longest = max(*(len(row.prompt_ids) for row in rows), *(len(probe.ids) for probe in reference.probes))
    with _serving(server_program, file, 2 * longest + 8 * ANSWER_TOKENS) as server:
        verdict = _judge(server, reference)
        greedy = PLAIN | {"return_tokens": True, "cache_prompt": False}
        answers = [
            server.ask("completion", prompt=ids, n_predict=min(ANSWER_TOKENS, positions - len(ids)), **greedy)
            for ids in _prompts(server, trained, rows, findings)
        ]
    if late := next((token for each in answers for token in each["tokens"][:-1] if token in end_ids), None):
        message = f"llama.cpp does not stop at the end token {trained.tokenizer.decode([late])}"
        raise refuse("export", message, f"nothing was written; {NEWER}")
    shortfalls = [_shortfalls(merged, row.prompt_ids, each["tokens"]) for row, each in zip(rows, answers, strict=True)]
    same = sum(not any(each) for each in shortfalls)
    if not sum(map(sum, shortfalls)) / sum(map(len, shortfalls)) <= LARGEST_SHORTFALL:
        message = f"llama.cpp answers {len(rows) - same} of {len(rows)} prompts otherwise than the tuned model"
        if not (is_quantized or findings):
            raise refuse("export", message, f"nothing was written; try --gguf-type f32, or {NEWER}")
        findings.append(warning("gguf", message, "choose a --gguf-type with more bits" if is_quantized else NEWER))
    elif not verdict.keeps_the_tuning:
        findings.append(warning("gguf", f"model.gguf {verdict}", "choose a --gguf-type with more bits"))
    return GgufCheck(len(rows), same, sum(each["stop_type"] == "eos" for each in answers), verdict, findings)
