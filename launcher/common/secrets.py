"""Keeps tokens out of what is stored or shown."""

import os
import re

SECRET_VARIABLES = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "WANDB_API_KEY",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
)
SECRET_SHAPES = re.compile(r"hf_[A-Za-z0-9]{20,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)|(?<=Bearer )\S+")


def redacted(text: str) -> str:
    for name in SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "")) > 3:
            text = text.replace(secret, "***")
    return SECRET_SHAPES.sub("***", text)
