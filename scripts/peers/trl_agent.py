"""The RL gauntlet's job as a trl script: `trl_agent.py MODEL ROWS OUT STEPS`. It resumes from its last checkpoint."""

import sys
from pathlib import Path

import trl
from datasets import load_dataset
from peft import LoraConfig
from rl_code import Desk, judged  # type: ignore[import-not-found]  # It lies beside this script.
from transformers import set_seed
from transformers.trainer_utils import get_last_checkpoint

if __name__ == "__main__":
    model, rows, out, steps = sys.argv[1:]
    Path(out).mkdir(exist_ok=True)
    set_seed(0)
    sizes = {"max_steps": int(steps), "per_device_train_batch_size": 4, "num_generations": 4, "save_steps": 3}
    settings = {"learning_rate": 3e-3, "max_completion_length": 200, "use_cpu": True, "bf16": False, "report_to": []}
    trainer = trl.GRPOTrainer(
        model,
        judged,
        trl.GRPOConfig(out, **sizes, **settings),
        load_dataset("json", data_files=rows, split="train"),
        peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
        environment_factory=Desk,
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out))
    trainer.save_model(f"{out}/model")
