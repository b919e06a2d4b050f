"""GGUF through llama.cpp's own converter, and an Ollama Modelfile that formats prompts as training did."""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ftlaunch.common.files import link_or_copy
from ftlaunch.common.serialization import read_json, write_json
from ftlaunch.data.prompts import MARK, encode_prompt
from ftlaunch.data.store import Examples, read_manifest
from ftlaunch.export.llama_cpp import CONVERTED_TYPES, LlamaCpp, run_program
from ftlaunch.findings import Refusal
from ftlaunch.inference.models import TrainedRun
from ftlaunch.model.rounding import round_stochastically

FILE = "model.gguf"
GREEDY = "PARAMETER temperature 0\nPARAMETER repeat_penalty 1\n"
"""As `generate` and `serve` answer. Ollama would sample, and penalize repeats."""


def write_gguf(trained: TrainedRun, folder: Path, dtype: torch.dtype, llama_cpp: LlamaCpp, kind: str) -> None:
    """Adds `model.gguf` and a Modelfile to the export in `folder`, whose weights are in `dtype`."""
    is_direct = kind in CONVERTED_TYPES
    converted_type = kind if is_direct else "f16"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = Path(scratch) / trained.run.path.absolute().name  # The converter names the model after its folder.
        _copy_for_converter(trained, folder, source, _rounding_for(dtype, converted_type))
        converted = folder / FILE if is_direct else Path(scratch) / "unquantized.gguf"
        command = [sys.executable, llama_cpp.converter, source, "--outfile", converted, "--outtype", converted_type]
        fix = "a checkout of the newest llama.cpp, named with --llama-cpp, may know this model"
        run_program("llama.cpp's converter", command, fix)
        if not is_direct:
            run_program("llama-quantize", [llama_cpp.quantize, converted, folder / FILE, kind], "update llama.cpp")
    (folder / "Modelfile").write_text(modelfile(trained), encoding="utf-8")


def _rounding_for(dtype: torch.dtype, converted_type: str) -> torch.dtype | None:
    """The type that the converter would round the weights to, and so lose small updates. f16 has all of bf16's bits."""
    target = {"f16": torch.float16, "bf16": torch.bfloat16}.get(converted_type)
    return None if dtype in (target, torch.bfloat16) else target


def _copy_for_converter(trained: TrainedRun, folder: Path, copy: Path, rounding: torch.dtype | None) -> None:
    copy.mkdir()
    for file in filter(Path.is_file, folder.iterdir()):
        if file.name == "tokenizer_config.json":
            write_json(copy / file.name, read_json(file) | _special_tokens(trained))
        elif file.suffix == ".safetensors" and rounding:
            weights = load_file(file)
            for name, weight in weights.items():
                if weight.is_floating_point() and weight.ndim > 1:  # GGUF keeps vectors in fp32.
                    weights[name] = round_stochastically(weight, rounding, name)
            save_file(weights, copy / file.name)
        else:
            link_or_copy(file, copy / file.name)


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
    start = _go(opening)
    after_answer = "\n"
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
    # For a model with tools or reasoning, Ollama takes the GGUF file's own template, which lacks the system message.
    system = read_manifest(trained.run.data)["prompts"]["system"]
    system_line = f'SYSTEM """{system}"""\n' if system and '"""' not in system and not system.endswith('"') else ""
    return f'FROM ./{FILE}\nTEMPLATE """{start}{turns}"""\n{system_line}{GREEDY}{stops}'
