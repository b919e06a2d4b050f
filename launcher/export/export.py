"""One merged model that plain transformers loads, checked against the tuned model before it gets its name."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ftlaunch.common.files import checksums, copy_into
from ftlaunch.common.serialization import write_json
from ftlaunch.common.terminal import say_waiting
from ftlaunch.data.chat.saving import save_chat_template
from ftlaunch.data.store import Examples
from ftlaunch.evaluation.json_answers import trained_schema
from ftlaunch.evaluation.labels import label_set
from ftlaunch.export.check import Reference, Verdict, predictions, probes_of
from ftlaunch.export.folder import staged_export
from ftlaunch.export.gguf import FILE, write_gguf
from ftlaunch.export.gguf_check import GgufCheck, check_gguf
from ftlaunch.export.llama_cpp import LlamaCpp
from ftlaunch.findings import Finding, Refusal, note, refuse, warning
from ftlaunch.inference.models import TrainedRun
from ftlaunch.model.loading import DTYPES, free_memory, load_weights
from ftlaunch.model.merging import merged, round_model
from ftlaunch.run.card import model_card
from ftlaunch.run.known_rows import remember_rows
from ftlaunch.run.outcome import prompting_of
from ftlaunch.run.result import RESULT_FILE, Result

LARGEST_DIVERGENCE = {"fp32": 1e-4, "bf16": 0.05, "fp16": 0.01}
"""Beyond this an export is broken, however far tuning has moved the model."""


@dataclass(frozen=True)
class Exported:
    verdict: Verdict
    gguf: GgufCheck | None
    """How llama.cpp has answered, if it was asked."""
    findings: list[Finding] = field(default_factory=list)


def export(
    trained: TrainedRun, folder: Path, precision: str | None, llama_cpp: LlamaCpp | None, gguf_type: str
) -> Exported:
    """Writes the merged model to `folder`, in place of any earlier one.

    Without a `precision`, it is that of training, or fp32 if that cannot hold the tuning.
    """
    findings = []
    with staged_export(folder) as staging:
        chosen = precision or trained.run.plan().precision
        reference, verdict = _write_and_judge(trained, staging, chosen)
        if chosen != "fp32" and not precision and not _is_faithful(verdict, chosen):
            findings.append(note("export", f"the export is in fp32, since one in {chosen} {verdict}"))
            chosen = "fp32"
            reference, verdict = _write_and_judge(trained, staging, chosen)
        findings += _objections(verdict, chosen)
        result = _write_records(trained, staging)

        check = None
        if llama_cpp:
            say_waiting(f"converting it to {gguf_type} GGUF")
            write_gguf(trained, staging, DTYPES[chosen], llama_cpp, gguf_type)
        if llama_cpp and llama_cpp.server and not (trained.record.shape.encoder_decoder or trained.record.data.images):
            say_waiting("trying it in llama.cpp")
            model = load_weights(str(staging), trained.config, "auto")
            check = check_gguf(trained, model, reference, llama_cpp.server, staging / FILE, gguf_type.startswith("q"))
            del model  # Windows cannot rename a folder whose files are mapped.
        free_memory()
    remember_rows(trained.run, result)
    return Exported(verdict, check, findings)


def _write_and_judge(trained: TrainedRun, folder: Path, precision: str) -> tuple[Reference, Verdict]:
    """Writes the weights in this precision, loads them again as users would, and compares their predictions."""
    for earlier in folder.iterdir():
        earlier.unlink()
    dtype = _dtype_for_merging(trained, precision)
    probes = probes_of(Examples(trained.run.data, "train"), trained.record.shape.encoder_decoder)
    model = trained.load("tuned", export_as=dtype)
    tuned = predictions(model, probes)
    original = None
    if trained.config.lora.enabled:
        with model.disable_adapter():
            original = predictions(model, probes)
        model = merged(model)

    say_waiting("writing the merged model")
    round_model(model, DTYPES[precision])
    model.config.use_cache = True
    model.save_pretrained(folder)
    del model
    free_memory()

    if original is None and (model := _original_model(trained)):
        original = predictions(model, probes)
        del model
        free_memory()
    reference = Reference(probes, tuned, original)
    return reference, reference.judge(predictions(load_weights(str(folder), trained.config, "auto"), probes))


def _dtype_for_merging(trained: TrainedRun, precision: str) -> torch.dtype:
    """fp32, unless all of the model's own weights were frozen in the export's precision, which halves the memory."""
    config = trained.config
    trains_whole_modules = not config.lora.enabled or config.lora.modules_to_save or config.train.vision != "frozen"
    is_as_trained = precision == trained.run.plan().precision
    return DTYPES[precision] if is_as_trained and not trains_whole_modules else torch.float32


def _original_model(trained: TrainedRun) -> Any:
    """None if its weights are gone, since a fully trained model does not need them."""
    try:
        return trained.load("original", export_as=DTYPES[trained.run.plan().precision])
    except Refusal:
        return None


def _is_faithful(verdict: Verdict, precision: str) -> bool:
    return verdict.keeps_the_tuning and verdict.divergence <= LARGEST_DIVERGENCE[precision]


def _objections(verdict: Verdict, precision: str) -> list[Finding]:
    """Refuses a broken export, and warns where the 16 bits that the user has asked for cost a part of the tuning."""
    if _is_faithful(verdict, precision):
        return []
    if precision != "fp32" and verdict.divergence <= LARGEST_DIVERGENCE[precision]:
        return [warning("export", f"in {precision}, the export {verdict}", "export it with --dtype fp32")]
    fix = "use model/ as it is" if precision == "fp32" else "try --dtype fp32"
    message = f"the merged model does not predict what the tuned one does: it {verdict}"
    raise refuse("export", message, f"nothing was written; {fix}")


def _write_records(trained: TrainedRun, folder: Path) -> Result:
    """Adds the tokenizer, the chat template, the card and the result's record, which it returns."""
    run = trained.run
    copy_into(run.tokenizer, folder)
    save_chat_template(folder, trained.config, run.data, trained.record.data.template_steps)
    (folder / "README.md").write_text(model_card(run, trained.result), encoding="utf-8")
    labels = label_set(trained)
    label_ids = list(map(list, labels.labels)) if labels else []
    prompting = replace(prompting_of(run), labels=label_ids, schema=trained_schema(trained))
    result = replace(trained.result, checksums=checksums(folder, "*.safetensors"), base=None, prompting=prompting)
    write_json(folder / RESULT_FILE, result)
    return result
