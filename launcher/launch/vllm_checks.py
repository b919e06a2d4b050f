"""Checks, before any weights load, that there is a vLLM to start or to ask."""

import shutil
from collections.abc import Iterator

import httpx

from ftlaunch.config.schema import Config
from ftlaunch.data.summary import DataSummary
from ftlaunch.findings import Finding, Refusal, error
from ftlaunch.generation.vllm_api import Unavailable, VllmApi
from ftlaunch.model.shape import ModelShape
from ftlaunch.planning.plan import sizes_of
from ftlaunch.supervisor.vllm_command import vllm_program


def check_vllm(config: Config, shape: ModelShape, data: DataSummary | None) -> Iterator[Finding]:
    url = config.generation.url
    if not url:
        if not shutil.which(program := vllm_program(config)[0]):
            fix = "install it in an environment of its own, and set generation.vllm_command=THAT/bin/vllm"
            yield error("engine", f"vLLM is asked for, and there is no program {program}", f"{fix}; or leave it out")
        return
    try:
        served = VllmApi(url).models()[0]
    except (Unavailable, Refusal, httpx.InvalidURL, ValueError, LookupError) as problem:
        yield error("engine", f"no vLLM answers at {url} ({problem})", "start it, or correct generation.url")
        return
    needed = min(sizes_of(config, shape, data).longest, shape.max_positions or 10**9)
    if (served.get("max_model_len") or needed) < needed:
        message = f"vLLM at {url} takes {served['max_model_len']:,} tokens, and this run needs {needed:,}"
        yield error("engine", message, f"start it with --max-model-len {needed}")
