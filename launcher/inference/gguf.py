"""GGUF through llama.cpp's own converter, and an Ollama Modelfile that formats prompts as training did."""

import json
import re
import sys
from pathlib import Path

from ftlaunch.data.prompts import encode_prompt
from ftlaunch.data.store import Examples
from ftlaunch.findings import Refusal
from ftlaunch.inference.llama_cpp import CONVERTED_TYPES, LlamaCpp, run_program
from ftlaunch.inference.models import TrainedRun

FILE = "model.gguf"
MARK = "Qzxqmarkq"


def write_gguf(trained: TrainedRun, folder: Path, llama_cpp: LlamaCpp, kind: str) -> None:
    is_direct = kind in CONVERTED_TYPES
    converted = folder / (FILE if is_direct else "unquantized.gguf")
    options = ["--outfile", converted, "--outtype", kind if is_direct else "f16"]
    fix = "a checkout of the newest llama.cpp, named with --llama-cpp, may know this model"
    settings = folder / "tokenizer_config.json"
    own = settings.read_bytes()
    settings.write_text(json.dumps(json.loads(own) | _special_tokens(trained)), encoding="utf-8")
    run_program("llama.cpp's converter", [sys.executable, llama_cpp.converter, folder, *options], fix)
    settings.write_bytes(own)
    if not is_direct:
        run_program("llama-quantize", [llama_cpp.quantize, converted, folder / FILE, kind], "update llama.cpp")
        converted.unlink()
    (folder / "Modelfile").write_text(modelfile(trained), encoding="utf-8")


def _adds_bos(trained: TrainedRun) -> bool:
    return bool(Examples(trained.run.data, "train")[0].input_ids[0] == trained.tokenizer.bos_token_id)


def _special_tokens(trained: TrainedRun) -> dict[str, object]:
    """llama.cpp begins and stops by these settings, and not by the chat template."""
    end = trained.tokenizer.convert_ids_to_tokens(trained.record.vocabulary.end_ids[0])
    return {"eos_token": end, "add_bos_token": _adds_bos(trained)}


def _between(trained: TrainedRun, *roles: str) -> list[str]:
    """What training puts before, between and after the contents of these turns."""
    tokenizer = trained.tokenizer
    messages = [{"role": role, "content": MARK} for role in roles]
    ids = encode_prompt(tokenizer, trained.run.data, trained.config, messages)
    adds_bos = _adds_bos(trained) and ids[0] == tokenizer.bos_token_id  # Then llama.cpp does so itself.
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
