"""One job, spelled for each peer. Each function returns a script or module with its arguments."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RANK = 16
ALPHA = 32
NO_TELEMETRY = {"AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What an expert would set. Gradient checkpointing is then off, and the frozen weights are in `precision`."""

    micro_batch: int
    precision: str = "fp32"
    attention: str = "sdpa"
    padding_free: bool = False
    liger: bool = False


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    data: Path
    """JSON lines: tokens and labels, in the order of training; or `prompt` and `completion` as text."""
    out: Path
    scratch: Path
    steps: int
    batch: int
    lr: float
    on_cpu: bool
    tuning: Tuning | None
    """None leaves trl's defaults."""
    tokenized: bool = True
    max_length: int = 2048
    save_every: int | None = None
    """With checkpoints, the peer also gets every safeguard that it has."""
    grpo: dict[str, Any] = field(default_factory=dict)
    lr_key: str = "learning_rate"
    has_adapter: bool = True
    dropout: float = 0.0
    in_4_bits: bool = False
    on_pairs: bool = False
    """DPO. Each line has both answers as text, and as tokens."""

    def write(self, settings: dict[str, Any], suffix: str) -> str:
        """Writes JSON, which is YAML too. The name follows the content, so the same job has the same command."""
        text = json.dumps(settings)
        file = self.scratch / f"job-{zlib.crc32(text.encode()):08x}{suffix}"
        file.write_text(text)
        return str(file)

    def arguments(self) -> dict[str, Any]:
        """In the words of transformers."""
        arguments: dict[str, Any] = {"max_steps": self.steps, self.lr_key: self.lr, "use_cpu": self.on_cpu}
        if tuning := self.tuning:
            arguments["per_device_train_batch_size"] = tuning.micro_batch
            arguments["gradient_accumulation_steps"] = self.batch // tuning.micro_batch
            arguments |= {name: tuning.precision == name for name in ("bf16", "fp16")}
        if self.save_every:
            return arguments | {
                "save_steps": self.save_every,
                "enable_jit_checkpoint": True,
                "auto_find_batch_size": True,
            }
        return arguments | {"save_strategy": "no"}


def _script(job: Job, name: str, arguments: dict[str, Any]) -> list[str]:
    settings = {"model": job.model, "data": str(job.data), "out": str(job.out), "resume": bool(job.save_every)}
    lora = {"r": RANK, "lora_alpha": ALPHA, "lora_dropout": job.dropout} if job.has_adapter else None
    trainer = "GRPO" if job.grpo else "DPO" if job.on_pairs else "SFT"
    settings |= {"lora": lora, "in_4_bits": job.in_4_bits, "trainer": trainer, "arguments": arguments}
    return [str(HERE / name), job.write(settings, ".json")]


def trl(job: Job) -> list[str]:
    arguments = job.arguments()
    if job.grpo:
        arguments |= job.grpo | {"shuffle_dataset": False, "logging_steps": 1}
    elif job.tokenized:
        arguments |= {"train_sampling_strategy": "sequential", "max_length": None}
    else:
        arguments["max_length"] = job.max_length
    if tuning := job.tuning:
        dtype = DTYPES[tuning.precision if job.has_adapter else "fp32"]  # Trained weights stay in fp32, as ours do.
        loading = {"dtype": dtype, "attn_implementation": tuning.attention}
        arguments |= {"model_init_kwargs": loading, "activation_checkpointing": False, "use_liger_kernel": tuning.liger}
        arguments |= {"padding_free": True} if tuning.padding_free and not job.grpo else {}
    return _script(job, "trl_script.py", arguments)


def unsloth(job: Job) -> list[str]:
    return _script(job, "unsloth_script.py", job.arguments() | {"train_sampling_strategy": "sequential"})


def llamafactory(job: Job) -> list[str]:
    assert job.tuning
    settings = job.arguments() | {
        "model_name_or_path": job.model,
        "stage": "dpo" if job.on_pairs else "sft",
        "do_train": True,
        "finetuning_type": "lora" if job.has_adapter else "full",
        "lora_dropout": job.dropout,
        "quantization_bit": 4 if job.in_4_bits else None,
        "lora_rank": RANK,
        "lora_alpha": ALPHA,
        "lora_target": "all",
        "template": "chatml",
        "cutoff_len": job.max_length,
        "disable_gradient_checkpointing": True,
        "flash_attn": {"eager": "disabled", "sdpa": "sdpa"}.get(job.tuning.attention, "fa2"),
        "output_dir": str(job.out),
        "report_to": "none",
        "dataset": "rows",
        "dataset_dir": str(job.scratch),
    }
    rows = {"file_name": str(job.data), "columns": {"prompt": "prompt", "query": None, "response": "completion"}}
    (job.scratch / "dataset_info.json").write_text(json.dumps({"rows": rows}))
    if job.tokenized:
        from datasets import Dataset

        no_media = dict.fromkeys(("images", "videos", "audios")) if job.on_pairs else {}
        Dataset.from_json(str(job.data)).map(lambda _: no_media).save_to_disk(job.scratch / "tokens")
        settings |= {"tokenized_path": str(job.scratch / "tokens"), "disable_shuffling": True}
    return ["llamafactory.cli", "train", job.write(settings, ".yaml")]


def axolotl(job: Job) -> list[str]:
    assert job.tuning and job.tokenized and not job.on_pairs  # Its DPO is trl's trainer.
    settings = {
        "base_model": job.model,
        "datasets": [{"path": str(job.data), "ds_type": "json", "type": None}],
        "dataset_prepared_path": str(job.scratch / "prepared"),
        "dataset_num_proc": 1,
        "shuffle_merged_datasets": False,
        "curriculum_sampling": True,
        "sequence_len": job.max_length,
        "pad_to_sequence_len": False,
        "adapter": "qlora" if job.in_4_bits else "lora" if job.has_adapter else None,
        "load_in_4bit": job.in_4_bits,
        "lora_r": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": job.dropout,
        "lora_target_linear": True,
        "max_steps": job.steps,
        "micro_batch_size": job.tuning.micro_batch,
        "gradient_accumulation_steps": job.batch // job.tuning.micro_batch,
        "learning_rate": job.lr,
        "lr_scheduler": "linear",
        "warmup_steps": 0,
        "max_grad_norm": 1.0,
        "bf16": job.tuning.precision == "bf16",
        "fp16": job.tuning.precision == "fp16",
        "attn_implementation": job.tuning.attention,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "output_dir": str(job.out),
    }
    if job.on_cpu:  # Its fused LoRA kernels need Triton on a GPU.
        settings |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False)
        settings["plugins"] = ["axolotl_on_cpu.OnCpu"]
    return ["axolotl.cli.train", job.write(settings, ".yaml")]


PEERS: dict[str, Callable[[Job], list[str]]] = {each.__name__: each for each in (trl, llamafactory, axolotl, unsloth)}
