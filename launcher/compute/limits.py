"""The kernels' block sizes. The memory estimate reads them too, so this module imports no torch."""

FUSED_HEAD_ELEMENTS = {"cuda": 2**25, "mps": 2**24, "cpu": 2**23 - 2**16}
"""The fused head computes this many logits at a time. From 32 MiB, glibc would map fresh pages for each chunk."""
WIDE_HEAD_ROWS = 1024
"""Each chunk reads the whole head twice. With a few hundred tokens in it, that takes a GPU longer than the products."""
ALIGNED_COLUMNS = 128
BLOCK_QUERIES = 128
MOST_KEPT_KEYS = 512
"""A CPU attends in blocks. One with more keys than this is not kept for the backward pass, but computed again."""
TILE_TOKENS = 4096
"""A tiled feed-forward block works on so many tokens at a time."""
MOST_QUERIES = 16384
"""Of one example in one call of FlashAttention, whose backward pass holds several fp32 copies of their gradient."""
TRITON_RANKS = (*range(1, 17), 32)
"""Of an adapter inside `gate_kernels`. With others, a block does not fit in the registers."""
UPDATE_CHUNK = 2**24
"""So many bf16 weights are widened at once for their update."""


def head_chunk_elements(device: str, vocabulary: int, is_wide: bool) -> int:
    """Returns how many logits the fused head holds at a time."""
    return max(FUSED_HEAD_ELEMENTS[device], WIDE_HEAD_ROWS * vocabulary if is_wide else 0)


def kept_head_rows(hidden: int) -> int:
    """A trained head keeps the softmax of this many tokens, which is as large as two of its own gradients."""
    return 2 * hidden
