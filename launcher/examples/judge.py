"""A reward from a model behind an OpenAI endpoint. `JUDGE_URL`, `JUDGE_MODEL` and `JUDGE_API_KEY` say which."""

import asyncio
import json
import os
from typing import Any

import httpx

QUESTION = "A customer wrote:\n{prompt}\n\nThe reply was:\n{completion}\n\nHow helpful is the reply, from 1 to 5?"
GRADE = {
    "type": "object",
    "properties": {"grade": {"enum": [1, 2, 3, 4, 5]}},
    "required": ["grade"],
    "additionalProperties": False,
}


async def helpfulness(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """Gives each completion from 0 to 1. It catches no error: ftlaunch waits an outage out, and scores none."""
    key = os.environ.get("JUDGE_API_KEY")
    async with httpx.AsyncClient(
        base_url=os.environ.get("JUDGE_URL", "http://127.0.0.1:8000/v1"),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=None,
    ) as client:
        return await asyncio.gather(*(_grade(client, *pair) for pair in zip(prompts, completions, strict=True)))


async def _grade(client: httpx.AsyncClient, prompt: str, completion: str) -> float:
    request = {
        "model": os.environ.get("JUDGE_MODEL") or (await client.get("/models")).json()["data"][0]["id"],
        "messages": [{"role": "user", "content": QUESTION.format(prompt=prompt, completion=completion)}],
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "grade", "schema": GRADE, "strict": True}},
    }
    response = await client.post("/chat/completions", json=request)
    answer = response.raise_for_status().json()["choices"][0]["message"]["content"]
    return (int(json.loads(answer)["grade"]) - 1) / 4
