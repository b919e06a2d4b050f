"""Text from a model, with the run's end tokens and never the model's own sampling settings."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.hooks import RemovableHandle
from transformers import GenerationConfig, LogitsProcessorList

from ftlaunch.compute.sampling import Sampling
from ftlaunch.data.images.processor import image_inputs
from ftlaunch.findings import refuse
from ftlaunch.model.generation import can_cache, decoder_prompt
from ftlaunch.model.internals import transformers_model
from ftlaunch.run.folder import RunRecord

_PROVEN: WeakKeyDictionary[Any, tuple[bool, bool]] = WeakKeyDictionary()


def generate_ids(
    model: Any, record: RunRecord, prompts: Sequence[Sequence[int]], sampling: Sampling, streamer: Any = None
) -> list[list[int]]:
    """Generates each answer's tokens, up to and with its end token."""
    limit = None if record.shape.encoder_decoder else record.shape.max_positions
    rooms = [min(sampling.max_new_tokens, limit - len(each)) if limit else sampling.max_new_tokens for each in prompts]
    if min(rooms, default=1) < 1:
        message = f"the prompt has {max(map(len, prompts))} tokens, and the model takes {limit}"
        raise refuse("index_out_of_range", message, "shorten it")
    answers: dict[int, list[int]] = {}
    may_pad, may_cache = _what_is_safe(model, record)
    # A prompt near the model's limit must not cut its neighbours' answers.
    batches = [(room, 0 if may_pad else len(prompt)) for room, prompt in zip(rooms, prompts, strict=True)]
    for room, length in dict.fromkeys(batches):
        places = [place for place, own in enumerate(batches) if own == (room, length)]
        batch = [prompts[place] for place in places]
        limited = replace(sampling, max_new_tokens=room)
        answers |= zip(places, _generate(model, record, batch, limited, may_cache, streamer), strict=True)
    return [answers[place] for place in range(len(prompts))]


def _what_is_safe(model: Any, record: RunRecord) -> tuple[bool, bool]:
    """Returns whether the model generates rightly from padded prompts, and with its cache."""
    if record.shape.packable or record.shape.encoder_decoder:
        return True, can_cache(model)
    if model not in _PROVEN:
        may_cache = can_cache(model) and _generates_as_it_trains(model, [[5, 6, 7]], use_cache=True)
        may_pad = _generates_as_it_trains(model, [[5, 6, 7], [5, 6, 20, 21, 22, 23]], use_cache=may_cache)
        _PROVEN[model] = (may_pad, may_cache)
    return _PROVEN[model]


@torch.no_grad()
def _generates_as_it_trains(model: Any, prompts: list[list[int]], use_cache: bool) -> bool:
    """Compares the logits of three generated tokens with those of a plain pass over the first prompt alone."""
    device = model.get_input_embeddings().weight.device
    tokens = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, 0, "left").to(device)
    settings = GenerationConfig(
        min_new_tokens=3, max_new_tokens=3, use_cache=use_cache, output_logits=True, return_dict_in_generate=True
    )
    model.eval()
    try:
        output = model.generate(input_ids=tokens, attention_mask=(tokens != 0).long(), generation_config=settings)
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
        return False
    alone = output.sequences[:1, tokens.shape[1] - len(prompts[0]) : -1]
    expected = model(input_ids=alone, attention_mask=torch.ones_like(alone), use_cache=False).logits[0, -3:]
    return logits_agree(model, torch.stack(output.logits)[:, 0], expected.float())


def logits_agree(model: Any, found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two ways of computing the same logits differ only by the model's rounding."""
    is_exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    gap = (found - expected).abs().mean() / expected.std()
    return bool(gap <= (1e-4 if is_exact else 0.1))


@torch.no_grad()
def _generate(
    model: Any, record: RunRecord, prompts: Sequence[Sequence[int]], sampling: Sampling, use_cache: bool, streamer: Any
) -> list[list[int]]:
    vocabulary, shape = record.vocabulary, record.shape
    embedding = model.get_input_embeddings().weight
    rows, side = [torch.tensor(prompt) for prompt in prompts], "right" if shape.encoder_decoder else "left"
    tokens = pad_sequence(rows, True, vocabulary.pad_id, side).to(embedding.device)
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, side).to(embedding.device)
    shaping = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "min_p")}
    settings = GenerationConfig(
        max_new_tokens=sampling.max_new_tokens,
        do_sample=sampling.temperature > 0,
        num_beams=1,
        repetition_penalty=sampling.repetition_penalty,
        eos_token_id=vocabulary.end_ids,
        pad_token_id=vocabulary.pad_id,
        suppress_tokens=vocabulary.suppressed_ids or None,
        use_cache=use_cache,
        **(shaping if sampling.temperature > 0 else {}),
    )
    model.eval()
    inputs = {"input_ids": tokens, "attention_mask": mask} | image_inputs(prompts, tokens)
    if shape.encoder_decoder:  # As part of the prompt, a forced first token is neither streamed nor returned.
        tokens = inputs["decoder_input_ids"] = tokens.new_tensor([decoder_prompt(model)] * len(prompts))
    start = tokens.shape[1]
    penalties = LogitsProcessorList([lambda so_far, logits: sampling.penalize(so_far[:, start:], logits)])
    with nullcontext() if use_cache or not mask.all() else _counting_its_own_positions(model):
        output = model.generate(**inputs, generation_config=settings, logits_processor=penalties, streamer=streamer)
    answers = output[:, start:].tolist()
    ends = [next((i + 1 for i, token in enumerate(ids) if token in vocabulary.end_ids), len(ids)) for ids in answers]
    return [ids[:end] for ids, end in zip(answers, ends, strict=True)]


def _counting_its_own_positions(model: Any) -> RemovableHandle:
    """Drops the positions that `generate` passes. It counts them from 0, where RoBERTa and its like begin later."""

    def drop(_module: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, {name: value for name, value in options.items() if name != "position_ids"}

    handle: RemovableHandle = transformers_model(model).register_forward_pre_hook(drop, with_kwargs=True)
    return handle


def to_text(tokenizer: Any, record: RunRecord, ids: Sequence[int]) -> str:
    """Decodes an answer. Added tokens such as `<think>` stay visible; the end token does not."""
    return str(tokenizer.decode([token for token in ids if token not in record.vocabulary.end_ids]))


def answer(
    model: Any, tokenizer: Any, record: RunRecord, prompts: Sequence[Sequence[int]], sampling: Sampling
) -> list[str]:
    return [to_text(tokenizer, record, ids).strip() for ids in generate_ids(model, record, prompts, sampling)]
