import gc
import json
import os
import sys
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import count

import pytest
from hypothesis import settings

from tests.simulator.machines import IS_SIMULATED, MACHINES

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # The libraries' objects are many, and live as long as the tests.


def pytest_addoption(parser):
    help = "`quick` leaves out the tests marked `release`, and `release` runs only those"
    parser.addoption("--tier", choices=["all", "quick", "release"], default="all", help=help)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (tier := config.getoption("tier")) != "all":
        cases = defaultdict(count)
        kept = []
        for item in items:
            marker = item.get_closest_marker("release")
            number = next(cases[item.path, item.originalname])
            is_for_release = marker is not None and number >= marker.kwargs.get("but_first", 0)
            if is_for_release == (tier == "release"):
                kept.append(item)
        items[:] = kept
    gc.freeze()


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < (needed := marker.kwargs.get("count", 1)):
            pytest.skip(f"needs {needed} CUDA GPU(s); `make test-sim` simulates them")
    if item.get_closest_marker("simulator") and not IS_SIMULATED:
        pytest.skip("needs the simulated driver: `make test-sim`")
    if item.get_closest_marker("windows") and sys.platform != "win32":
        pytest.skip("needs Windows: `make test-windows` uses Wine")


@pytest.fixture
def simulated(tmp_path):
    """`simulated("2xa100", fault=...)` gives the variables that put a launch on that machine."""
    return lambda name, **changes: replace(MACHINES[name], **changes).variables(tmp_path / "machine")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FTLAUNCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("gpt2", ...)` is the folder of a tiny real model, built once."""
    from tests.tiny import tiny_model

    return cache(
        lambda architecture="llama", **options: tiny_model(tmp_path_factory.mktemp("model"), architecture, **options)
    )


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    """Like `tiny`, for vision-language models with their processors."""
    from tests.tiny_vision import tiny_vision_model

    return cache(lambda architecture: tiny_vision_model(tmp_path_factory.mktemp(architecture), architecture))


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


@pytest.fixture(scope="session")
def gpu_job(job):
    """`job` on the machine's GPUs, as the plan sees fit."""
    return [*job, "hardware.device=auto", "train.precision=auto", "checkpoint.every_steps=3"]


@pytest.fixture(scope="session")
def on_cpu(job, tmp_path_factory):
    """The undisturbed run of `job`."""
    from tests.driving import train

    return train(tmp_path_factory.mktemp("cpu") / "run", *job)
