"""`RUN/base/`: the starting weights, written out where they cannot be loaded straight from the named model.

That is so when a run starts from an earlier adapter, which is merged in and so becomes the reference model too;
when it starts from random weights; when FSDP, which cannot resize a sharded embedding, needs a larger vocabulary; and
when weights that are stored in MXFP4 are to be sharded or quantized anew.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import torch

from ftlaunch.common.files import atomic_directory, copy_into
from ftlaunch.common.serialization import read_json, write_json
from ftlaunch.model.embeddings import apply_vocabulary
from ftlaunch.model.identity import identify
from ftlaunch.model.loading import DTYPES, load_weights, random_model
from ftlaunch.model.merging import merge_adapter, round_model
from ftlaunch.model.score_models import holds_score_model
from ftlaunch.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles
from ftlaunch.model.stacking import EARLIER
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.integrity import BASE_IDENTITY, same_model


def write_base(run: RunFolder) -> None:
    record = run.record()
    config = run.config()
    files = same_model(record.model, record.identity, run.path)
    as_stored = replace(config, task="reward" if holds_score_model(files) else "sft")
    if config.model.random_weights:
        torch.manual_seed(config.train.seed)
        model = random_model(files.folder, config)
    elif files.adapter:
        # It is rounded here, since rounding as it is loaded for training would lose what the adapter adds.
        dtype = DTYPES[run.plan().precision]
        has_whole_modules = read_json(Path(files.adapter) / ADAPTER_CONFIG).get("modules_to_save")
        model = load_weights(files.folder, as_stored, torch.float32 if has_whole_modules else dtype)
        model = merge_adapter(model, files.adapter)
        round_model(model, dtype)
    else:
        model = load_weights(files.folder, as_stored, "auto")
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
