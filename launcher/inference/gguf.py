"""GGUF through llama.cpp's own converter, and an Ollama Modelfile that formats prompts as training did."""

import json
import re
import subprocess
import sys
from pathlib import Path

from ftlaunch.data.prompts import encode_prompt
from ftlaunch.findings import Refusal, refuse
from ftlaunch.inference.models import TrainedRun

FILE = "model.gguf"
MARK = "Qzxqmarkq"


def write_gguf(trained: TrainedRun, folder: Path, converter: Path, kind: str) -> None:
    command = [sys.executable, str(converter), str(folder), "--outfile", str(folder / FILE), "--outtype", kind]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or ["no message"])[-1]
        fix = "install what the converter imports (pip install gguf sentencepiece), or update llama.cpp"
        raise refuse("export", f"llama.cpp's converter failed: {reason}", fix)
    (folder / "Modelfile").write_text(modelfile(trained), encoding="utf-8")


def _between(trained: TrainedRun, *roles: str) -> list[str]:
    """What training puts before, between and after the contents of these turns."""
    tokenizer = trained.tokenizer
    messages = [{"role": role, "content": MARK} for role in roles]
    ids = encode_prompt(tokenizer, trained.run.data, trained.config, messages)
    # llama.cpp adds the beginning token itself where the tokenizer does.
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id == ids[0]
    return str(tokenizer.decode(ids[adds_bos:], clean_up_tokenization_spaces=False)).split(MARK)


def _go(text: str) -> str:
    """As a Go string, so that braces and quotes in it stay text."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""


def modelfile(trained: TrainedRun) -> str:
    opening, after_user = _between(trained, "user")
    start, after_answer = _go(opening), "\n"
    try:
        before_system, after_system, _ = _between(trained, "system", "user")
        start = (
            "{{ if .System }}"
            + _go(before_system)
            + "{{ .System }}"
            + _go(after_system)
            + "{{ else }}"
            + start
            + "{{ end }}"
        )
    except (Refusal, ValueError):
        pass  # The template has no system turn.
    if len(pieces := _between(trained, "user", "assistant", "user")) == 4:
        after_answer = pieces[2]
    turns = (
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}' + _go(after_user)
        + '{{ else if eq .Role "assistant" }}{{ .Content }}' + _go(after_answer) + "{{ end }}{{ end }}"
    )  # fmt: skip
    ends = (trained.tokenizer.decode([token]) for token in trained.record.vocabulary.end_ids)
    stops = "".join(f'PARAMETER stop "{end}"\n' for end in ends if not re.search(r'["\n]', end))
    return f'FROM ./{FILE}\nTEMPLATE """{start}{turns}"""\n{stops}'
