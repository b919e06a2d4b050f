"""`random_model.py SHAPE FOLDER`: a Llama of a real model's shape, with random weights, made without a network."""

import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 2048),
    "1b": (2048, 8192, 16, 32, 8, 128256),  # Llama 3.2
    "8b": (4096, 14336, 32, 32, 8, 128256),  # Llama 3.1
}


def main(shape: str, folder: Path) -> None:
    """Each of the words `w0`, `w1`, ... is one token."""
    *sizes, vocabulary = SHAPES[shape]
    special = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"}
    words = [*special.values(), "the", "User:", "Assistant:", *(f"w{number}" for number in range(vocabulary - 6))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    config = LlamaConfig(
        **dict(zip(FIELDS, sizes, strict=True)),
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        tie_word_embeddings=shape != "8b",
        bos_token_id=None,
        eos_token_id=1,
        pad_token_id=2,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
