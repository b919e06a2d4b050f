"""Completions for a decoder. A prompt is computed once for its whole group, and finished sequences leave the batch.

Each sequence draws from a seed of its own, so it does not depend on its batch or on the number of processes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    CacheLayerMixin,
    DynamicCache,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.findings import refuse
from ftlaunch.model.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    """Is taken from a token's logit for each time that the answer has it already."""
    presence_penalty: float = 0.0
    """Is taken from a token's logit if the answer has it already."""
    logit_bias: dict[int, float] = field(default_factory=dict)
    """Is added to these tokens' logits."""

    def penalize(self, answers: Tensor, logits: Tensor) -> Tensor:
        """Applies OpenAI's penalties and bias to (sequences, vocabulary) logits, given the answers' tokens so far."""
        if self.frequency_penalty or self.presence_penalty:
            counts = torch.zeros_like(logits).scatter_add_(1, answers, torch.ones_like(answers, dtype=logits.dtype))
            logits = logits - self.frequency_penalty * counts - self.presence_penalty * counts.sign()
        if self.logit_bias:
            bias = torch.zeros_like(logits[0])
            bias[list(self.logit_bias)] = logits.new_tensor(list(self.logit_bias.values()))
            logits = logits + bias
        return logits

    def processors(self, suppressed: list[int], device: torch.device) -> LogitsProcessorList:
        wanted = [
            suppressed and SuppressTokensLogitsProcessor(suppressed, device),
            self.repetition_penalty != 1 and RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)),
            self.temperature not in (0, 1) and TemperatureLogitsWarper(float(self.temperature)),
            self.top_k and TopKLogitsWarper(self.top_k),
            self.top_p < 1 and TopPLogitsWarper(self.top_p),
            self.min_p and MinPLogitsWarper(self.min_p),
        ]
        return LogitsProcessorList([processor for processor in wanted if processor])


@torch.no_grad()
def sample(
    model: torch.nn.Module,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    sampling: Sampling,
    vocabulary: Vocabulary,
    device: torch.device,
    others_busy: Callable[[bool], bool] | None = None,
) -> list[list[int]]:
    """Returns a completion for each prompt.

    `others_busy` is for sharded weights, where every rank must make the same number of forward passes.
    """
    distinct = {prompt: place for place, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    rows = [torch.tensor(prompt) for prompt in distinct]
    tokens = pad_sequence(rows, True, vocabulary.pad_id, "left").to(device)
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, "left").to(device)
    cache = DynamicCache(config=model.config)
    # A model without attention, such as Mamba, multiplies the new tokens by the mask, and so needs only theirs.
    is_recurrent = bool(cache.layers) and not any(isinstance(layer, CacheLayerMixin) for layer in cache.layers)

    def next_logits(new: Tensor) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
        seen = mask[:, -new.shape[1] :] if is_recurrent else mask
        inputs = {"input_ids": new, "attention_mask": seen, "position_ids": positions}
        return torch.as_tensor(model(**inputs, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1].float())

    keep = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)
    logits, tokens, mask = next_logits(tokens).to(device)[keep], tokens[keep], mask[keep]
    if not (is_recurrent or any(isinstance(each, CacheLayerMixin) and each.get_seq_length() for each in cache.layers)):
        message = "this model ignores transformers' cache, so its samples would be wrong"
        raise refuse("model", message, "use another model for GRPO")
    cache.reorder_cache(keep)

    draws = np.stack([np.random.RandomState(seed).random_sample(sampling.max_new_tokens) for seed in seeds])
    processors = sampling.processors(vocabulary.suppressed_ids, device)
    completions: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    for position in range(sampling.max_new_tokens):
        if not logits.amax(1).isfinite().all():
            raise NonFiniteError("the sampling probabilities are NaN or infinite")
        chosen = _choose(processors(tokens, logits), sampling.temperature, draws[active, position])
        for sequence, token in zip(active, chosen.tolist(), strict=True):
            completions[sequence].append(token)
        going = [row for row, sequence in enumerate(active) if completions[sequence][-1] not in vocabulary.end_ids]
        if not going or position + 1 == sampling.max_new_tokens:
            break
        if len(going) < len(active):
            keep = torch.tensor(going, device=device)
            active, chosen, tokens, mask = [active[row] for row in going], chosen[keep], tokens[keep], mask[keep]
            cache.reorder_cache(keep)
        tokens, mask = torch.cat([tokens, chosen[:, None]], 1), torch.nn.functional.pad(mask, (0, 1), value=1)
        if others_busy:
            others_busy(True)
        logits = next_logits(chosen[:, None]).to(device)
    while others_busy and others_busy(False):
        model(input_ids=tokens[:1, -1:], use_cache=False)
    return completions


def _choose(logits: Tensor, temperature: float, draws: np.typing.NDArray[np.float64]) -> Tensor:
    if temperature == 0:
        return logits.argmax(1)
    cumulative = logits.softmax(1).cumsum(1)
    # Just under the total, so that rounding can never pick a token past the last possible one.
    targets = torch.from_numpy(draws).to(cumulative.dtype).to(logits.device)[:, None].clamp(max=1 - 1e-6)
    return torch.searchsorted(cumulative, targets * cumulative[:, -1:], right=True).squeeze(1)
