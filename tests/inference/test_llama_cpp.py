"""Against a real llama.cpp, with the converter that an export fetches."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, LlamaTokenizer

from ftlaunch.data.store import Examples
from ftlaunch.export.check import Reference, predictions, probes_of
from ftlaunch.export.gguf_check import _serving, check_gguf
from ftlaunch.findings import Refusal
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run.folder import RunFolder
from tests.driving import ftlaunch, ftlaunch_json, train
from tests.tiny import CHATML

PLACES = os.pathsep.join([str(Path(os.environ.get("LLAMA_CPP", ""), "bin").absolute()), os.environ["PATH"]])
SERVER = shutil.which("llama-server", path=PLACES)
pytestmark = pytest.mark.skipif(
    not SERVER, reason="needs llama.cpp, such as conda-forge's, on the PATH or in $LLAMA_CPP"
)


@pytest.fixture(scope="module")
def run(tickets_job, tiny, tmp_path_factory):
    """Its tokenizer is of Llama 2's kind: of the byte-level ones, llama.cpp takes only those that it knows.

    Training has to add a pad token, and a turn ends with a token that is neither the tokenizer's end nor a known one.
    """
    folder = tmp_path_factory.mktemp("gguf")
    model = shutil.copytree(
        tiny(initializer_range=0.05, vocab_size=356, eos_token_id=2, pad_token_id=None), folder / "model"
    )
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    tokenizer = LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, [], add_prefix_space=False)
    tokenizer.add_tokens(["<|im_start|>", "<|over|>"], special_tokens=True)
    tokenizer.chat_template = CHATML.replace("<|im_end|>", "<|over|>")
    tokenizer.save_pretrained(model)
    return train(folder / "run", *tickets_job, f"model.name={model}", "train.max_steps=60")


@pytest.fixture(scope="module")
def exported(run):
    done = ftlaunch("export", run, run.parent / "merged", "--gguf")
    assert "the tuned model's answer to 8 of 8 prompts, and ends 8" in done.stdout and "warning" not in done.stderr
    assert "model.gguf keeps 100% of the tuning" in done.stdout
    return run.parent / "merged" / "model.gguf"


@pytest.mark.release
def test_llama_cpp_answers_as_generate_does_and_stops(run, exported):
    """Through the server: on a busy machine llama-completion exits before it has printed the whole answer."""
    with _serving(SERVER, exported, context=512) as server:
        for prompt in ("Ticket 7 is about my money", "Ticket 8 is about my things"):
            messages = [{"role": "system", "content": "Answer."}, {"role": "user", "content": prompt}]
            (choice,) = server.ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=50)["choices"]
            assert choice["message"]["content"] == ftlaunch_json("generate", run, prompt)["tuned"]
            assert choice["finish_reason"] == "stop"


@pytest.mark.release
def test_an_f16_file_keeps_a_tuning_that_is_smaller_than_its_steps(run, tickets_job, tmp_path):
    """The base's weights are bf16 numbers, as those of published models are."""
    base = shutil.copytree(run / "model", tmp_path / "base", ignore=shutil.ignore_patterns("ftlaunch.json"))
    AutoModelForCausalLM.from_pretrained(run / "model", dtype="bfloat16").save_pretrained(base)
    words = [f"model.name={base}", "train.max_steps=2", "train.lr=5e-6", "data.system=Other."]
    small = train(tmp_path / "run", *tickets_job, *words)
    said = ftlaunch("export", small, tmp_path / "merged", "--gguf").stdout
    assert 90 <= int(re.search(r"model.gguf keeps (\d+)%", said)[1]) <= 110


@pytest.mark.release
def test_q4_k_m(run, exported, tmp_path):
    done = ftlaunch("export", run, tmp_path / "small", "--gguf-type=Q4_K_M")
    (file,) = (tmp_path / "small").glob("*.gguf")
    assert "ends 8 by itself" in done.stdout and file.stat().st_size < 0.6 * exported.stat().st_size


@pytest.mark.release
def test_a_file_that_answers_otherwise_or_does_not_load_is_refused(run, exported, tmp_path):
    trained = TrainedRun.open(RunFolder(run), RunFolder(run).config())
    other = trained.load("original")
    probes = probes_of(Examples(run / "data", "train"), encoder_decoder=False)[:1]
    reference = Reference(probes, predictions(other, probes), None)
    with pytest.raises(Refusal, match="8 of 8 prompts otherwise"):
        check_gguf(trained, other, reference, SERVER, exported, is_quantized=False)
    (cut := tmp_path / "cut.gguf").write_bytes(exported.read_bytes()[:50_000])
    with pytest.raises(Refusal, match=r"cannot run the GGUF file: .*corrupted or incomplete"):
        check_gguf(trained, other, reference, SERVER, cut, is_quantized=False)


@pytest.mark.release
def test_a_reason_that_llama_cpp_failed_to_log_is_still_given(exported, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(exported.read_bytes()[:50_000])
    (loses_first_log := tmp_path / "llama-server").write_text(
        f'#!/bin/sh\nmkdir "$0.started" 2>/dev/null && exec >/dev/null 2>&1\nexec {shlex.quote(SERVER)} "$@"\n'
    )
    loses_first_log.chmod(0o755)
    with pytest.raises(Refusal, match="corrupted or incomplete"), _serving(str(loses_first_log), cut, context=512):
        pass
