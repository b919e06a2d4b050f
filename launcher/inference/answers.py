"""Text from a model, with the run's end tokens and never the model's own sampling settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from ftlaunch.compute.sampling import Sampling
from ftlaunch.data.images.processor import image_inputs
from ftlaunch.findings import refuse
from ftlaunch.model.generation import can_cache, decoder_prompt
from ftlaunch.run.folder import RunRecord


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
    for room in dict.fromkeys(rooms):  # A prompt near the model's limit must not cut its neighbours' answers.
        places = [place for place, own in enumerate(rooms) if own == room]
        batch, limited = [prompts[place] for place in places], replace(sampling, max_new_tokens=room)
        answers |= zip(places, _generate(model, record, batch, limited, streamer), strict=True)
    return [answers[place] for place in range(len(prompts))]


@torch.no_grad()
def _generate(
    model: Any, record: RunRecord, prompts: Sequence[Sequence[int]], sampling: Sampling, streamer: Any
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
        use_cache=can_cache(model),
        **(shaping if sampling.temperature > 0 else {}),
    )
    model.eval()
    inputs = {"input_ids": tokens, "attention_mask": mask} | image_inputs(prompts, tokens)
    if shape.encoder_decoder:  # As part of the prompt, a forced first token is neither streamed nor returned.
        tokens = inputs["decoder_input_ids"] = tokens.new_tensor([decoder_prompt(model)] * len(prompts))
    answers = model.generate(**inputs, generation_config=settings, streamer=streamer)[:, tokens.shape[1] :].tolist()
    ends = [next((i + 1 for i, token in enumerate(ids) if token in vocabulary.end_ids), len(ids)) for ids in answers]
    return [ids[:end] for ids, end in zip(answers, ends, strict=True)]


def to_text(tokenizer: Any, record: RunRecord, ids: Sequence[int]) -> str:
    """Decodes an answer. Added tokens such as `<think>` stay visible; the end token does not."""
    return str(tokenizer.decode([token for token in ids if token not in record.vocabulary.end_ids]))


def answer(
    model: Any, tokenizer: Any, record: RunRecord, prompts: Sequence[Sequence[int]], sampling: Sampling
) -> list[str]:
    return [to_text(tokenizer, record, ids).strip() for ids in generate_ids(model, record, prompts, sampling)]
