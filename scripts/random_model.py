"""`random_model.py SHAPE FOLDER`: a model of a real one's shape, with random weights, made without a network."""

import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ftlaunch.data.chat.formats import PLAIN

FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 2048),
    "narrow": (128, 448, 8, 8, 2, 128),  # The 8B's proportions, with a head as small beside long examples.
    "1b": (2048, 8192, 16, 32, 8, 128256),  # Llama 3.2
    "8b": (4096, 14336, 32, 32, 8, 128256),  # Llama 3.1
    "30b-a3b": (2048, 6144, 48, 32, 4, 151936),  # Qwen3
}
MIXTURES = {"30b-a3b": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}}


def config_of(shape: str) -> Any:
    return AutoConfig.for_model(
        "qwen3_moe" if shape in MIXTURES else "llama",
        **dict(zip(FIELDS, SHAPES[shape], strict=True)),
        **MIXTURES.get(shape, {}),
        max_position_embeddings=131072,
        tie_word_embeddings=shape in ("tiny", "1b"),
        bos_token_id=None,
        eos_token_id=1,
        pad_token_id=2,
    )


def word_tokenizer(vocabulary: int) -> Any:
    """Each of the words `w0`, `w1`, ... is one token."""
    special = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"}
    words = [*special.values(), "the", "User:", "Assistant:", *(f"w{number}" for number in range(vocabulary - 6))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=PLAIN, **special)


def main(shape: str, folder: Path) -> None:
    config = config_of(shape)
    word_tokenizer(config.vocab_size).save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
