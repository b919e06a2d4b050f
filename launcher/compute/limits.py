"""The kernels' block sizes. The memory estimate reads them too, so this module imports no torch."""

FUSED_HEAD_ELEMENTS = {"cuda": 2**25, "mps": 2**24, "cpu": 2**23 - 2**16}
"""The fused head computes this many logits at a time. From 32 MiB, glibc would map fresh pages for each chunk."""
BLOCK_QUERIES = 128
MOST_KEPT_KEYS = 512
"""A CPU attends in blocks. One with more keys than this is not kept for the backward pass, but computed again."""


def kept_head_rows(hidden: int) -> int:
    """A trained head keeps the softmax of this many tokens, which is as large as two of its own gradients."""
    return 2 * hidden
