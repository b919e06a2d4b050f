import json
import os
from functools import cache

import pytest
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FTLAUNCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("gpt2", ...)` is the folder of a tiny real model, built once."""
    from tests.tiny import tiny_model

    return cache(
        lambda architecture="llama", **options: tiny_model(tmp_path_factory.mktemp("model"), architecture, **options)
    )


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """17 rows of uneven length that suit every recipe. With 4 held out, batches of 4 end each epoch on a single row."""
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"
    lines = [
        {
            "prompt": f"What is {n} plus {n % 5}?" + " Think." * (n % 4),
            "chosen": "It is " * (n % 3) + str(n + n % 5),
            "rejected": "No idea",
        }
        for n in range(17)
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture(scope="session")
def job(tiny, rows):
    """The overrides of a small run: 10 steps, with 4 to an epoch."""
    return [
        f"model.name={tiny()}",
        f"data.path={rows}",
        "data.eval_size=4",
        "train.batch_size=4",
        "train.max_steps=10",
        "train.lr=3e-3",
        "train.precision=fp32",  # Runs are compared to 1e-4, also on a CPU whose plan would choose bf16.
        "hardware.device=cpu",
    ]
