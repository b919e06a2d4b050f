"""Reward models: a decoder with transformers' `score` head of one label, in place of the head that predicts tokens."""

from pathlib import Path
from typing import Any

from ftlaunch.common.serialization import read_json
from ftlaunch.model.source import ADAPTER_CONFIG, ModelFiles

HEAD = "score"


def head_of(model: Any) -> Any:
    """The last layer, whichever kind of model it is."""
    return model.get_output_embeddings() or getattr(model, HEAD, None)


def gives_scores(model: Any) -> bool:
    return model.get_output_embeddings() is None and hasattr(model, HEAD)


def holds_score_model(files: ModelFiles) -> bool:
    if files.adapter:
        return bool(read_json(Path(files.adapter) / ADAPTER_CONFIG).get("task_type") == "SEQ_CLS")
    settings = read_json(Path(files.folder) / "config.json")
    is_classifier = any(name.endswith("ForSequenceClassification") for name in settings.get("architectures") or [])
    return is_classifier and len(settings.get("id2label", ())) == 1
