"""Where a model comes from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ROPE_FILE = "rope_scaling.json"
"""Beside an adapter, which has no config of the model to hold it."""
# In order of preference. transformers reads the older .bin files with `weights_only=True`.
WEIGHT_FILES = [["model*.safetensors"], ["pytorch_model*.bin"]]


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    name: str
    """The hub id or absolute folder of the full weights."""
    revision: str | None
    """The pinned commit of a hub model."""
    folder: str
    """Where the full model's config is on this machine, and its weights once they are fetched."""
    adapter: str | None = None
    """The folder of an earlier adapter, which is merged into the weights before training."""

    @classmethod
    def local(cls, folder: Path) -> Self:
        return cls(name=str(folder), revision=None, folder=str(folder))

    @property
    def tokenizer_folder(self) -> str:
        has_own = self.adapter and (Path(self.adapter) / "tokenizer_config.json").exists()
        return self.adapter if self.adapter and has_own else self.folder


def weight_files(folder: str) -> list[Path]:
    for patterns in WEIGHT_FILES:
        if found := sorted(file for pattern in patterns for file in Path(folder).glob(pattern)):
            return found
    return []
