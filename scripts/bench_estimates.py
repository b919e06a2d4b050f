"""The estimates of memory and speed for GPUs, beside what torchtune's makers measured and published in their README.

Each job has batches of two full rows in bf16, and the rank and checkpointing of their configs. The A6000's memory
shows that it ran without checkpointing.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ftlaunch.config.compose import load_config
from ftlaunch.hardware.profile import read_profile
from ftlaunch.model.describe import describe_model
from ftlaunch.planning.memory import GIB, estimate
from ftlaunch.planning.plan import Plan, PlannerInputs, sizes_of
from ftlaunch.planning.speed import step_seconds

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMAS = {"3B": (3072, 8192, 28, 24), "8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
LLAMAS["405B"] = (16384, 53248, 126, 128)


@dataclass(frozen=True)
class Published:
    model: str
    recipe: str
    machine: str
    gib: float
    tokens_per_second: float
    length: int = 2048
    rank: int = 8
    checkpointing: bool = True
    activation_offload: bool = False


PUBLISHED = [
    Published("8B", "sft_lora", "rtx4090", 16.2, 3083),
    Published("8B", "sft_lora", "a6000", 30.3, 4699, checkpointing=False),
    Published("8B", "sft_qlora", "rtx4090", 7.4, 2413),
    Published("70B", "sft_lora", "8xa100-80gb", 27.6, 3497, rank=16),
    Published("405B", "sft_qlora", "8xa100-80gb", 44.8, 653, rank=16),
    Published("3B", "sft_lora", "a100-80gb", 8.5, 8210, length=4096, activation_offload=True),
    Published("3B", "sft_qlora", "a100-80gb", 4.6, 8035, length=4096, activation_offload=True),
]


def estimated(job: Published, folder: Path) -> tuple[float, float]:
    """GiB of tensors on each GPU, and tokens per second over all of them."""
    sizes = dict(zip(FIELDS, LLAMAS[job.model], strict=True)) | {"num_key_value_heads": 8, "vocab_size": 128256}
    others = {"model_type": "llama", "max_position_embeddings": 8192, "tie_word_embeddings": job.model == "3B"}
    (folder / "config.json").write_text(json.dumps(sizes | others))
    machine = read_profile(job.machine)
    gpus = len(machine.gpus)
    config = load_config(
        [f"recipe={job.recipe}", f"lora.r={job.rank}", f"data.max_length={job.length}", f"train.batch_size={2 * gpus}"]
    )
    shape = describe_model(config, str(folder))
    inputs = PlannerInputs(config=config, machine=machine, shape=shape, sizes=sizes_of(config, shape, None))
    plan = Plan(
        strategy="fsdp" if gpus > 1 else "single",
        processes=gpus,
        device="cuda",
        precision="bf16",
        quantization=config.model.quantization,
        packing=True,
        micro_batch_size=2,
        token_budget=2 * job.length,
        gradient_checkpointing=job.checkpointing,
        activation_offload=job.activation_offload,
    )
    memory = estimate(inputs, plan)
    return memory.gib - memory.runtime / GIB, config.batch_size * job.length / step_seconds(inputs, plan)


def main(folder: Path) -> None:
    print(
        "| Llama | Recipe | Machine | GiB, published | Estimate | Tokens/s, published | Estimate |\n" + "|---" * 7 + "|"
    )
    for job in PUBLISHED:
        gib, speed = estimated(job, folder)
        memory = f"{job.gib} | {gib:.1f} ({gib / job.gib - 1:+.0%})"
        pace = f"{job.tokens_per_second:,} | {speed:,.0f} ({speed / job.tokens_per_second - 1:+.0%})"
        print(f"| {job.model} | `{job.recipe}` | `{job.machine}` | {memory} | {pace} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
