"""One merged model that plain transformers loads, checked against the tuned model before it gets its name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ftlaunch.common.files import checksums, copy_into
from ftlaunch.common.serialization import write_json
from ftlaunch.common.terminal import say_waiting
from ftlaunch.data.chat.saving import save_chat_template
from ftlaunch.data.images.processor import image_inputs
from ftlaunch.data.store import Examples, images_of
from ftlaunch.findings import refuse
from ftlaunch.inference.export_folder import staged_export
from ftlaunch.inference.gguf import FILE, write_gguf
from ftlaunch.inference.gguf_check import GgufCheck, check_gguf
from ftlaunch.inference.llama_cpp import LlamaCpp
from ftlaunch.inference.models import TrainedRun
from ftlaunch.model.loading import DTYPES, free_memory, load_weights
from ftlaunch.run.card import model_card
from ftlaunch.run.result import RESULT_FILE

CHECKED_EXAMPLES, CHECKED_TOKENS = 3, 128
LARGEST_DIVERGENCE = {"fp32": 1e-4, "bf16": 0.05, "fp16": 0.01}


@torch.no_grad()
def _log_probs(model: Any, examples: Examples) -> torch.Tensor:
    rows = []
    for number in range(min(CHECKED_EXAMPLES, len(examples))):
        ids = examples[number].input_ids
        tokens = torch.tensor([ids if images_of(ids) else ids[-CHECKED_TOKENS:]])
        inputs = {"input_ids": tokens} | image_inputs([ids], tokens)
        if model.config.is_encoder_decoder:
            inputs["labels"] = torch.tensor([examples[number].labels[:CHECKED_TOKENS]])
        logits = model(**inputs).logits
        # A reward model's score is the log-odds of winning against an answer that scores 0.
        logits = torch.cat([logits, 0 * logits], 1) if logits.ndim == 2 else logits[0, -CHECKED_TOKENS:]
        rows.append(logits.log_softmax(-1, torch.float32))
    return torch.cat(rows)


def export(
    trained: TrainedRun, folder: Path, precision: str, llama_cpp: LlamaCpp | None, gguf_type: str
) -> tuple[float, GgufCheck | None]:
    """Writes the merged model to `folder`, in place of any earlier one.

    Returns its mean divergence from the tuned model's predictions, and how llama.cpp has answered, if it has.
    """
    run, examples = trained.run, Examples(trained.run.data, "train")
    with staged_export(folder) as staging:
        model = trained.load("tuned", export_as=DTYPES[precision])
        expected = _log_probs(model, examples)
        say_waiting("writing the merged model")
        merged = model.merge_and_unload() if trained.config.lora.enabled else model
        merged.config.use_cache = True
        merged.save_pretrained(staging)
        copy_into(run.tokenizer, staging)
        save_chat_template(staging, trained.config, run.data)
        (staging / "README.md").write_text(model_card(run, trained.result), encoding="utf-8")
        write_json(
            staging / RESULT_FILE, replace(trained.result, checksums=checksums(staging, "*.safetensors"), base=None)
        )
        del model, merged
        free_memory()

        merged, check = load_weights(str(staging), trained.config, "auto"), None
        found = _log_probs(merged, examples)
        divergence = abs(float((expected.exp() * (expected - found)).sum(-1).mean()))
        if not divergence <= LARGEST_DIVERGENCE[precision]:
            message = f"the merged model does not predict what the tuned one does (divergence {divergence:.2g})"
            raise refuse("export", message, "nothing was written; try --dtype fp32, or use model/ with peft")
        if llama_cpp:
            say_waiting(f"converting it to {gguf_type} GGUF")
            write_gguf(trained, staging, llama_cpp, gguf_type)
        if llama_cpp and llama_cpp.server and not (trained.record.shape.encoder_decoder or trained.record.data.images):
            say_waiting("trying it in llama.cpp")
            check = check_gguf(trained, merged, llama_cpp.server, staging / FILE, gguf_type.startswith("q"))
        del merged  # Windows cannot rename a folder whose files are mapped.
        free_memory()
    return divergence, check
