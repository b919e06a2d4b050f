"""The kernels that are proven on a pass through the whole model, in the form that the table of kernels calls."""

from functools import partial

import numpy as np
import torch

from ftlaunch.compute.compiling import compile_kernels
from ftlaunch.compute.packed_attention import attention_proves_itself
from ftlaunch.compute.rounded_adamw import sample_update
from ftlaunch.compute.scoring import Scorer, host_batch
from ftlaunch.compute.token_rows import use_token_rows

SAMPLE_LENGTHS = (131, 152)
"""Inductor tunes for the sizes that it sees first, and takes sizes that happen to be equal for the same one."""


def use_fused_head(scorer: Scorer) -> list[bool]:
    return [*use_token_rows(scorer.model), scorer.try_fused_head()]


def _use_attention(kind: str, scorer: Scorer) -> list[bool]:
    like = torch.empty(0, dtype=scorer.dtype, device=scorer.device)
    is_right = attention_proves_itself(kind, scorer.model.config.get_text_config(), like)
    scorer.attention = kind if is_right else "side by side"
    return [is_right]


use_blocks = partial(_use_attention, "blocks")
use_varlen = partial(_use_attention, "varlen")


def use_packing(scorer: Scorer) -> list[bool]:
    return [scorer.try_packing()]


def use_trimming(scorer: Scorer) -> list[bool]:
    return [] if (verdict := scorer.try_trimming()) is None else [verdict]


def use_compiling(scorer: Scorer) -> list[bool]:
    longest = getattr(scorer.model.config, "max_position_embeddings", None) or max(SAMPLE_LENGTHS)
    rows = [5 + (np.arange(min(length, longest)) + length) % 29 for length in SAMPLE_LENGTHS]

    def sample_pass() -> None:
        with torch.autocast(scorer.device.type, scorer.dtype, enabled=scorer.dtype != torch.float32):
            loss = scorer.model(**host_batch(rows, rows), fused_lm_head=True).log_probs.mean()
        loss.backward()
        scorer.model.zero_grad()
        if any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in scorer.model.parameters()):
            sample_update(scorer.device)

    return compile_kernels(sample_pass)
