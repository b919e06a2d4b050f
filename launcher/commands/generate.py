"""Answers with the tuned model. With no PROMPT it reads standard input, or chats when that is a terminal."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ftlaunch.commands.options import Parser, note_missing_tools, open_run_or_model, open_trained, require_generation
from ftlaunch.common.serialization import read_json
from ftlaunch.common.terminal import say_waiting
from ftlaunch.findings import Exit, refuse
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("generate", __doc__, json=True)
    parser.add_run_or_model()
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="`-` is standard input")
    parser.add_overrides("after the prompt, such as hardware.device=cpu")
    parser.add_argument("--compare", action="store_true", help="also give the original model's answer")
    parser.add_argument(
        "--file", type=Path, help="a table or JSON, read as in training; or text with a prompt on each line"
    )
    parser.add_argument("--prompts", type=Path, help=argparse.SUPPRESS)  # A JSON list of them, from `Run.generate`.
    parser.add_argument("--image", action="append", default=[], help="a file that the prompt is about; may be repeated")
    parser.add_argument("--system", help="the system message, in place of the run's")
    parser.add_argument("--tools", help="the tools on offer: JSON, or a file of it")
    parser.add_argument("--schema", type=Path, metavar="FILE", help="hold each answer to this JSON Schema")
    parser.add_argument("--chat", action="store_true", help="a conversation: each line of input is your next turn")
    parser.add_argument("--step", type=int, help="use this checkpoint")
    parser.add_argument(
        "--max-new-tokens", type=int, help="default: four times the longest answer in training, at least 256"
    )
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=1.0, help="sample within this share of the probability")
    parser.add_argument("--top-k", type=int, default=0, help="sample among this many tokens")
    parser.add_argument("--repetition-penalty", type=float, default=1.0, help="above 1, repeats are less likely")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    arguments = parser.parse(argv)
    if arguments.prompt and (arguments.file or arguments.chat) and "=" in arguments.prompt:
        arguments.overrides = [arguments.prompt, *arguments.overrides]
        arguments.prompt = None
    if stray := [word for word in arguments.overrides if "=" not in word]:
        raise refuse("usage", f"`ftlaunch generate` does not take {stray[0]}", "put text with spaces in quotes")
    _check_ranges(arguments)
    run = open_run_or_model(arguments.run, arguments.overrides)
    config = run.config(arguments.overrides)
    require_generation(run, arguments.run)
    if arguments.image and arguments.prompt is None and not arguments.chat:
        arguments.prompt = _trained_question(run)
    typed = None if arguments.file else _typed_prompts(arguments)
    tools = _read_tools(arguments.tools)

    say_waiting("loading the model")
    from ftlaunch.generation.generator import Sampling  # These import torch.
    from ftlaunch.generation.grammars import json_grammar, read_schema
    from ftlaunch.prediction.prompt_files import prompts_in
    from ftlaunch.serving.chat import Chat

    if not tools:
        note_missing_tools(config)
    trained = open_trained(run, config, arguments.step)
    if arguments.compare and "original" not in trained.sides:
        raise refuse(
            "usage", f"{arguments.run} is a model, which has no original", "leave --compare out, or name a run"
        )
    prompts = prompts_in(trained, arguments.file.expanduser()) if arguments.file else typed
    arguments.max_new_tokens = arguments.max_new_tokens or trained.longest_answer
    names = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty")
    grammar = json_grammar(read_schema(arguments.schema)) if arguments.schema else None
    sampling = Sampling(**{name: getattr(arguments, name) for name in names}, grammar=grammar)
    chat = Chat(trained, sampling, arguments.compare, arguments.seed, arguments.system, tools, arguments.image)
    if prompts is None:
        chat.interact()
    elif arguments.json:
        chat.print_json(prompts, many=bool(arguments.file or arguments.prompts))
    else:
        chat.stream(prompts)
    return Exit.DONE


def _check_ranges(arguments: argparse.Namespace) -> None:
    rules = {
        "--max-new-tokens": (arguments.max_new_tokens is None or arguments.max_new_tokens >= 1, "at least 1"),
        "--temperature": (arguments.temperature >= 0, "at least 0"),
        "--top-p": (0 < arguments.top_p <= 1, "above 0 and at most 1"),
        "--top-k": (arguments.top_k >= 0, "at least 0"),
        "--repetition-penalty": (arguments.repetition_penalty > 0, "above 0"),
    }
    for flag, (holds, words) in rules.items():
        if not holds:
            raise refuse("usage", f"{flag} is out of range", f"give a value {words}")
    if (arguments.top_p < 1 or arguments.top_k) and not arguments.temperature:
        raise refuse("usage", "--top-p and --top-k shape sampling, which is off", "add --temperature 0.8")
    if sum(map(bool, (arguments.prompt, arguments.file, arguments.chat))) > 1 or (arguments.chat and arguments.json):
        raise refuse("usage", "these options do not go together", "give one of PROMPT, --file and --chat")
    if arguments.image and arguments.file:
        raise refuse("usage", "--image does not go with --file", "give the file a column of images, as in training")


def _trained_question(run: RunFolder) -> Any:
    """The one question that training asked about every image, if it had one."""
    from ftlaunch.data.store import read_manifest

    return read_manifest(run.data)["prompts"].get("question")


def _typed_prompts(arguments: argparse.Namespace) -> list[Any] | None:
    """None asks for a chat."""
    if arguments.prompts:
        return list(read_json(arguments.prompts))
    if arguments.chat or (arguments.prompt is None and sys.stdin.isatty() and not arguments.json):
        return None
    if not (prompt := sys.stdin.read().strip() if arguments.prompt in (None, "-") else arguments.prompt):
        raise refuse("usage", "the prompt is empty", f'try: ftlaunch generate {arguments.run} "your prompt"')
    return [prompt]


def _read_tools(given: str | None) -> Any:
    from ftlaunch.data.chat.parts import read_tools
    from ftlaunch.data.readers.text_files import file_encoding, open_text
    from ftlaunch.data.rows import BadRow

    if given and not given.lstrip().startswith(("[", "{")):
        with open_text(path := Path(given).expanduser(), file_encoding(path, given)) as file:
            given = file.read()
    try:
        return read_tools(given)
    except BadRow:
        fix = 'write them as [{"name": "...", "description": "...", "parameters": {...}}]'
        raise refuse("usage", "--tools is not a JSON list of tools", fix) from None
