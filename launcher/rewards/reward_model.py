"""A reward model as one of GRPO's rewards: the result of `recipe=reward`, or any sequence classifier with one label."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from transformers import AutoTokenizer

from ftlaunch.common.files import checksums, digest_of
from ftlaunch.config.schema import Config, ModelConfig
from ftlaunch.data.chat.messages import Message
from ftlaunch.findings import refuse
from ftlaunch.model.files import fetch_weights, locate_model
from ftlaunch.model.loading import load_weights
from ftlaunch.model.merging import merge_adapter
from ftlaunch.model.rope_scaling import as_trained
from ftlaunch.model.score_models import holds_score_model
from ftlaunch.model.source import ModelFiles


def names_a_model(spec: str) -> bool:
    return Path(spec).is_dir() or ("/" in spec and ":" not in spec and not spec.endswith(".py"))


def model_checksums(specs: Sequence[str]) -> dict[str, str]:
    """For each reward model in a folder, something that changes with its weights."""
    folders = {spec: Path(spec) for spec in specs if Path(spec).is_dir()}
    weights = {
        spec: checksums(each, "model/*.safetensors") or checksums(each, "*.safetensors")
        for spec, each in folders.items()
    }
    return {f"the reward model {name_of(spec)}": digest_of(found) for spec, found in weights.items()}


def name_of(spec: str) -> str:
    path = Path(spec)
    return path.parent.name if path.name == "model" else path.name


class RewardModel:
    def __init__(self, files: ModelFiles, trust_remote_code: bool, on_cpu: bool) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(files.tokenizer_folder, trust_remote_code=trust_remote_code)
        if not self._tokenizer.chat_template:
            fix = "wrap it in a function of your own, and name that as file.py:function"
            raise refuse("reward", f"the reward model {files.adapter or files.name} has no chat template", fix)
        on_gpu = not on_cpu and torch.cuda.is_available()
        is_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        config = Config(task="reward", model=as_trained(ModelConfig(trust_remote_code=trust_remote_code), files))
        model = load_weights(files.folder, config, torch.bfloat16 if is_bf16 else torch.float32)
        if files.adapter:
            model = merge_adapter(model, files.adapter)
            model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        self._model = model.to("cuda" if on_gpu else "cpu").eval().requires_grad_(False)

    @torch.no_grad()
    def __call__(self, messages: list[Message], origin: str) -> float:
        """Scores one conversation alone, so that its score depends on no other. `origin` names its row."""
        limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        ids = self._tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        if limit and len(ids) > limit:
            message = f"{origin} has {len(ids):,} tokens with its completion, and the reward model takes {limit:,}"
            raise refuse("reward", message, "lower data.max_length or grpo.max_completion_length, in a new run")
        return float(self._model(torch.tensor([ids], device=self._model.device), use_cache=False).logits[0, 0])


@cache
def load_reward_model(spec: str, trust_remote_code: bool, on_cpu: bool) -> RewardModel:
    files = locate_model(ModelConfig(name=spec, trust_remote_code=trust_remote_code), key="grpo.rewards")
    if not holds_score_model(files):
        raise refuse("reward", f"{spec} is not a reward model", "train one with recipe=reward, and name its run")
    fetch_weights(files)
    return RewardModel(files, trust_remote_code, on_cpu)
