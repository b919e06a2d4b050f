"""Writes the pages that are made from the schema, the commands' parsers and the tables of causes and codes."""

import argparse
import importlib
from pathlib import Path
from typing import NoReturn

from finding_codes import CODES

from ftlaunch.commands import COMMANDS
from ftlaunch.commands.options import Parser
from ftlaunch.common.patching import replaced
from ftlaunch.config.keys import all_keys, default_of, describe_type
from ftlaunch.failures.causes import CAUSES

DOCS = Path(__file__).parent.parent / "docs"
MADE = "<!-- Made by `make docs`; edit scripts/write_docs.py. -->"


def configuration() -> str:
    rows = ""
    for key, field in all_keys().items():
        default = str(default_of(field)).replace("None", "null").replace("True", "true").replace("False", "false")
        rows += (
            f"| `{key}` | {describe_type(field.type).replace(' |', ',')} | `{default}` | {field.metadata['doc']} |\n"
        )
    return f"""{MADE}
# Configuration

Settings are layered: the defaults below, the recipe, your YAML file, the command line. `ftlaunch --cfg job` prints the
result.

```yaml
# mine.yaml, for `ftlaunch mine.yaml train.lr=1e-4`
recipe: sft_qlora
data:
  path: train.csv
  prompt: "Q: {{question}}"
  response: answer
```

Text needs only the shell's quotes, as in `data.prompt="Q: {{question}}, in short"`. Lists are `key=[a,b]`, and `~key`
restores the default. Hydra's `defaults` lists and `${{...}}` work, but `${{...}}` is never evaluated in paths of data,
prompts, templates or SLURM lines. `eval "$(ftlaunch completion bash)"` completes commands and keys; zsh and fish have
scripts too.

| Key | Takes | Default | Meaning |
|---|---|---|---|
{rows}"""


def troubleshooting() -> str:
    rows = "".join(f"| `{name}` | {cause.meaning} | {cause.action} | {cause.fix} |\n" for name, cause in CAUSES.items())
    return f"""{MADE}
# Troubleshooting

These causes name `failure` events, the answers of `ftlaunch diagnose LOG`, and findings. [Recovery](recovery.md)
explains the actions. Each worker's full output is in `RUN/logs/`.

| Cause | Meaning | Action | If it persists |
|---|---|---|---|
{rows}"""


def findings() -> str:
    sections = ""
    for title, codes in CODES.items():
        rows = "".join(f"| `{code}` | {meaning} |\n" for code, meaning in codes.items())
        sections += f"\n## {title}\n\n| Code | Meaning |\n|---|---|\n{rows}"
    return f"""{MADE}
# Finding codes

Every error, warning and note has a `code`, which `--json` and the run's events give beside its `message` and `fix`.
Scripts should look at the code, since the words may change. The [causes of failures](troubleshooting.md) are codes too.
{sections}"""


class _Parsing(Exception):
    """Carries a command's parser out of its `main`."""


def _parser_of(command: str) -> argparse.ArgumentParser:
    def hand_over(parser: Parser, argv: object) -> NoReturn:
        raise _Parsing(parser)

    module = importlib.import_module(f"ftlaunch.commands.{'importing' if command == 'import' else command}")
    try:
        with replaced(Parser, "parse", hand_over):
            module.main([])
    except _Parsing as parsing:
        parser: argparse.ArgumentParser = parsing.args[0]
        return parser
    raise AssertionError(f"{command} has no parser")


def _argument_row(action: argparse.Action) -> str:
    choices = ", ".join(f"`{choice}`" for choice in action.choices or ())
    value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
    spelled = f"{max(action.option_strings, key=len, default='')} {value}".strip()
    return f"| `{spelled}` | {'; '.join(filter(None, [action.help, choices]))} |\n"


def commands() -> str:
    sections = ""
    for command in COMMANDS:
        parser = _parser_of(command)
        shown = [action for action in parser._actions if action.dest != "help" and action.help != argparse.SUPPRESS]
        rows = "".join(map(_argument_row, sorted(shown, key=lambda action: bool(action.option_strings))))
        sections += f"\n## {command}\n\n{parser.description}\n\n| Argument | Meaning |\n|---|---|\n{rows}"
    return f"""{MADE}
# Commands

`ftlaunch COMMAND --help` says the same in a terminal. Without a command, ftlaunch trains. `KEY=VALUE` stands for any of
the [settings](configuration.md).

| Exit status | Meaning |
|---|---|
| 0 | The command did what was asked. |
| 1 | Training failed, and recovery could not save it. |
| 2 | The command was refused, with [findings](findings.md) that say why. |
| 75 | It was stopped with its work saved, and the same command continues. |
{sections}"""


PAGES = {
    "commands.md": commands,
    "configuration.md": configuration,
    "findings.md": findings,
    "troubleshooting.md": troubleshooting,
}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
