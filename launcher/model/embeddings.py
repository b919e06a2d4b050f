"""Makes a loaded model's embeddings and configs agree with the prepared vocabulary."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ftlaunch.model.generation import reset_generation_config
from ftlaunch.model.score_models import gives_scores
from ftlaunch.model.vocabulary import Vocabulary

# Rows that training never reached have decayed to nothing, or have all been pushed the same way by the softmax.
_VANISHED_NORM = 0.05
_TWIN_COSINE = 0.999
_BLOCK_ROWS = 8192


def apply_vocabulary(model: Any, vocabulary: Vocabulary) -> list[int]:
    """Fits a loaded model's embeddings and configs to the vocabulary. Call it before peft.

    Returns the tokens whose rows an adapter has to train, since frozen they would never work. A model that has been
    through this before, and was saved, keeps what its new rows have learned.
    """
    present = model.get_input_embeddings().weight.shape[0]
    untrained: list[int] = []
    if not any(isinstance(table, DTensor) or table.is_meta for table in _tables(model)):
        known = min(vocabulary.known_rows or vocabulary.model_rows, present)
        untrained = _untrained(model, [index for index in vocabulary.template_ids if index < known])
        if present < vocabulary.rows:
            _grow(model, vocabulary.rows)
        started = getattr(model.config, "added_token_ids", [])
        spare = [index for index in vocabulary.new_ids if index < min(present, vocabulary.model_rows)]
        _start_at_mean(model, known, [*(i for i in spare if i not in started), *range(present, vocabulary.rows)])
        if spare:
            model.config.added_token_ids = sorted({*started, *spare})
    elif present < vocabulary.rows:
        raise ValueError(f"sharded or offloaded embeddings cannot grow from {present} to {vocabulary.rows} rows")
    _align_configs(model, vocabulary)
    if vocabulary.foreign_end:
        untrained += [*vocabulary.template_ids, vocabulary.end_ids[0]]
    return sorted({*vocabulary.new_ids, *untrained})


def trainable_token_indices(model: Any, ids: list[int]) -> dict[str, list[int]] | None:
    """Returns the value for peft's `LoraConfig`. peft follows a tied head by itself; an untied one has to be named."""
    if not ids:
        return None
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    # peft goes by the config, here and when the adapter is loaded, also where the weights are not really tied.
    wanted = [embedding] if getattr(model.config, "tie_word_embeddings", False) else [embedding, head]
    return {name: list(ids) for name, module in model.named_modules() if any(module is each for each in wanted)}


def _grow(model: Any, rows: int) -> None:
    # FLAN-T5's config says "tied" though it has a head of its own, which resizing would replace with the embedding.
    falsely_tied = getattr(model.config, "tie_word_embeddings", False) and len(_tables(model)) > 1
    if falsely_tied:
        model.config.tie_word_embeddings = False
    device = model.get_input_embeddings().weight.device
    # Resizing draws random rows, which are overwritten afterwards.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        model.resize_token_embeddings(rows, mean_resizing=False)
    if falsely_tied:
        model.config.tie_word_embeddings = True


def _tables(model: Any) -> list[torch.Tensor]:
    """Returns the weights with a row for each token."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is None or head.weight is embedding.weight:
        return [embedding.weight]
    return [embedding.weight, head.weight]


@torch.no_grad()
def _start_at_mean(model: Any, known: int, rows: list[int]) -> None:
    """Sets these rows to the mean row. Its logit is the mean logit, so new tokens barely disturb the predictions."""
    if not rows:
        return
    bias = getattr(model.get_output_embeddings(), "bias", None)
    for table in _tables(model) + ([] if bias is None else [bias]):
        # In blocks and on the CPU: no full-size copy is made, and every device gets the same bits.
        total = sum(block.cpu().double().sum(dim=0) for block in table[:known].split(_BLOCK_ROWS))
        table[rows] = torch.as_tensor(total / known).to(table.dtype).to(table.device)


@torch.no_grad()
def _untrained(model: Any, ids: list[int]) -> list[int]:
    if not ids:
        return []
    found = torch.zeros(len(ids), dtype=torch.bool)
    for table in _tables(model):
        rows = table[ids].float()
        typical = table[:: max(1, len(table) // 1024)].float().norm(dim=1).median()
        directions = torch.nn.functional.normalize(rows, dim=1)
        alike = sum(
            (directions @ torch.nn.functional.normalize(block.float(), dim=1).T > _TWIN_COSINE).sum(dim=1)
            for block in table.split(_BLOCK_ROWS)
        )
        found |= ((rows.norm(dim=1) < _VANISHED_NORM * typical) | (alike > 1)).cpu()
    return [index for index, untrained in zip(ids, found.tolist(), strict=True) if untrained]


def _align_configs(model: Any, vocabulary: Vocabulary) -> None:
    for config in (model.config, model.config.get_text_config()):
        config.pad_token_id = vocabulary.pad_id
        config.eos_token_id = vocabulary.end_ids[0]
    if not gives_scores(model):
        reset_generation_config(model, vocabulary)
