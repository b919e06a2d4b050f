"""Makes generation start and stop as the training examples do, with none of the base model's own settings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ftlaunch.model.vocabulary import Vocabulary


def reset_generation_config(model: Any, vocabulary: Vocabulary) -> None:
    """Replaces the model's generation config with one that holds only the run's tokens.

    transformers fills whatever a call leaves unset from that config, so a summarizer's `min_length` or a chat model's
    penalties would bend every answer, here and wherever the result is loaded.
    """
    before = model.generation_config
    ends = vocabulary.end_ids
    model.generation_config = GenerationConfig(
        bos_token_id=before.bos_token_id,
        pad_token_id=vocabulary.pad_id,
        eos_token_id=ends[0] if len(ends) == 1 else list(ends),
        suppress_tokens=list(vocabulary.suppressed_ids) or None,
    )
    if model.config.is_encoder_decoder:
        if getattr(model.config, "decoder_start_token_id", None) is None:
            starts = (before.decoder_start_token_id, before.bos_token_id, vocabulary.pad_id)
            model.config.decoder_start_token_id = next(each for each in starts if each is not None)
        # mBART's training starts from the labels' last token, whatever its config says.
        model.generation_config.decoder_start_token_id = int(decoder_inputs(model, torch.tensor([ends[:1] * 2]))[0, 0])
        model.generation_config.forced_bos_token_id = before.forced_bos_token_id


def start_like(model: Any, labels: Sequence[int]) -> None:
    """Stops forcing an encoder-decoder's first token if these labels, of any training example, start otherwise."""
    if model.generation_config.forced_bos_token_id not in labels[:1]:
        model.generation_config.forced_bos_token_id = None


def decoder_prompt(model: Any) -> list[int]:
    """Returns the tokens that come before an encoder-decoder's answer."""
    settings = model.generation_config
    return [token for token in (settings.decoder_start_token_id, settings.forced_bos_token_id) if token is not None]


def decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    """Returns what an encoder-decoder's decoder reads while it predicts these labels."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        own: Tensor = model.prepare_decoder_input_ids_from_labels(labels=labels.clone())
        return own
    shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted < 0, model.config.pad_token_id)
