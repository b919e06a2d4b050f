"""The sizes of a model: all that the planner and the data checks need to know about it."""

from dataclasses import dataclass, field
from typing import Literal, get_args

Site = Literal[
    "head",
    "adapters",
    "feed_forward",
    "adapted_feed_forward",
    "attention_inputs",
    "experts",
    "residuals",
    "norms",
    "rotary",
    "last_layer",
]
"""A kind of place that a kernel can take over."""


@dataclass(frozen=True, kw_only=True)
class VisionShape:
    layers: int = 0
    hidden: int = 0
    intermediate: int = 0
    patch_values: int = 1
    """Pixel values in one patch."""
    patches_per_token: float = 0.0
    """The most that any of the run's examples has, for each of its tokens; 0 without images."""


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    model_type: str
    vocab_size: int
    """Rows of the input embedding."""
    max_positions: int | None
    """The longest sequence that the model takes; None where positions are relative and unbounded."""
    encoder_decoder: bool = False
    hidden: int = 0
    intermediate: int = 0
    """Width of the feed-forward activations per token, over all active experts."""
    gated: bool = True
    sites: list[Site] = field(default_factory=lambda: list(get_args(Site)))
    """The kinds of place that it has for kernels."""
    layers: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    dropout: bool = False
    parameters: int = 0
    embedding_parameters: int = 0
    """The embedding and the output head, counted once where they are tied."""
    linear_parameters: int = 0
    """Parameters that bitsandbytes can quantize."""
    expert_parameters: int = 0
    """Those of fused experts, which 4 bits quantize too."""
    experts_per_token: int = 0
    adapter_parameters: int = 0
    """With the modules that are trained whole beside it."""
    saves_head: bool = False
    """The output head is one of those."""
    frozen_parameters: int = 0
    """Those that full training leaves as they are."""
    stored_bytes: int = 2
    """Bytes per parameter in the model's files."""
    is_random: bool = False
    """The run starts from newly drawn weights, and not from the stored ones."""
    stored_quantization: str = "none"
    """`4bit`, `8bit` or another method's name, where the files are already quantized."""
    scaled_logits: bool = False
    """The model scales or caps its logits after the output head."""
    supports_sdpa: bool = True
    supports_flash: bool = False
    packable: bool = False
    """Tokens meet only in attention, so several examples can share one row."""
    takes_images: bool = False
    vision: VisionShape = VisionShape()

    @property
    def overflows_in_fp16(self) -> bool:
        """Whether the activations outgrow fp16's range, as in these families that were trained in bf16."""
        return "t5" in self.model_type or self.model_type.startswith("gemma3")
