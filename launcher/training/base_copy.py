"""`RUN/base/`: the starting weights, written out where they cannot be loaded straight from the named model.

That is so when a run starts from an earlier adapter, which is merged in and so becomes the reference model too, and
when FSDP, which cannot resize a sharded embedding, needs a larger vocabulary.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open

from ftlaunch.common.files import atomic_directory, copy_into
from ftlaunch.common.serialization import write_json
from ftlaunch.model import internals
from ftlaunch.model.embeddings import apply_vocabulary
from ftlaunch.model.identity import identify
from ftlaunch.model.loading import load_weights
from ftlaunch.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles
from ftlaunch.model.stacking import EARLIER
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.integrity import BASE_IDENTITY, same_model


def merge_adapter(model: Any, adapter: str | Path) -> Any:
    with safe_open(Path(adapter) / ADAPTER_WEIGHTS, "pt") as file:
        hidden = model.get_input_embeddings().weight.shape[1]
        whole = (file.get_slice(name).get_shape() for name in file.keys() if "lora_" not in name)  # noqa: SIM118
        rows = max((shape[0] for shape in whole if shape[1:] == [hidden]), default=0)
    if rows > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)
    with internals.adapting(model):
        return PeftModel.from_pretrained(model, str(adapter), torch_device="cpu").merge_and_unload()


def write_base(run: RunFolder) -> None:
    record, config = run.record(), run.config()
    files = same_model(record.model, record.identity, run.path)
    # Merging into 16-bit weights would round away part of what the adapter learned.
    exact = files.adapter and run.plan().precision == "fp32"
    model = load_weights(files.folder, config, torch.float32 if exact else "auto")
    if files.adapter:
        model = merge_adapter(model, files.adapter)
    is_only_merged = len(model.get_input_embeddings().weight) >= record.vocabulary.rows
    apply_vocabulary(model, record.vocabulary)
    with atomic_directory(run.base) as staging:
        model.save_pretrained(staging)
        copy_into(run.tokenizer, staging)
        write_json(staging / BASE_IDENTITY, identify(ModelFiles.local(staging)))
        if files.adapter and is_only_merged:  # The result is joined with it, whatever becomes of its own run.
            (staging / EARLIER).mkdir()
            for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                shutil.copyfile(Path(files.adapter) / name, staging / EARLIER / name)
            write_json(staging / EARLIER / BASE_IDENTITY, identify(replace(files, adapter=None)))
