"""Translates a config of axolotl, LLaMA-Factory or trl into one of ftlaunch."""

import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ftlaunch.commands.options import Parser
from ftlaunch.common.outputs import Output
from ftlaunch.common.seals import HASH_COMMENT, seal_line
from ftlaunch.common.terminal import command_line, findings_json, print_findings, print_json, printable, say_labelled
from ftlaunch.config.compose import to_yaml
from ftlaunch.config.importing import Imported, import_config
from ftlaunch.config.peers.tools import TOOLS
from ftlaunch.config.peers.trl import LEARNING_RATES
from ftlaunch.findings import Exit
from ftlaunch.run.protection import check_outside_runs


def main(argv: list[str]) -> int:
    parser = Parser("import", __doc__, json=True)
    parser.add_argument("file", type=Path, help="the other tool's YAML or JSON file")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.yaml", help="unset: standard output")
    parser.add_argument("--tool", choices=TOOLS, help="unset: told from the keys")
    parser.add_argument("--recipe", choices=LEARNING_RATES, help="for trl: the command that the file was for")
    arguments = parser.parse(argv)
    imported = import_config(arguments.file.expanduser(), arguments.tool, arguments.recipe)
    out = arguments.output
    text = "".join(_lines(imported, arguments.file))
    if out and not imported.unsupported:
        _write(out.expanduser(), text)
    if arguments.json:
        config = None if imported.unsupported else imported.tree
        facts = {"tool": imported.tool, "config": config, "unsupported": imported.unsupported}
        print_json(findings_json(imported.findings) | facts)
    else:
        print_findings(imported.findings)
        if out and not imported.unsupported:
            say_labelled("imported", f"{arguments.file}, of {imported.tool}, as {out}")
            say_labelled("next", command_line("ftlaunch", "plan", out))
        elif not imported.unsupported:
            sys.stdout.buffer.write(text.encode())  # YAML is UTF-8, whatever the terminal takes.
    return Exit.REFUSED if imported.unsupported else Exit.DONE


def _write(file: Path, text: str) -> None:
    check_outside_runs(file)
    Output(file, fix="choose another -o, or remove it").write_text(seal_line(text, "import", HASH_COMMENT) + text)


def _lines(imported: Imported, source: Path) -> Iterator[str]:
    yield _comment(f"From {source.name}, of {imported.tool}. Beside each setting stands the key that it comes from.")
    for finding in imported.findings:
        if finding.level == "warning":
            yield _comment(f"Warning: {finding.message}" + ("" if finding.message.endswith("?") else "."))
    section = None
    for key, value in imported.settings.items():
        group, _, name = key.rpartition(".")
        if group != section:
            yield f"\n{group}:\n" if group else "\n"
        section = group
        indent = "  " * bool(group)
        yield from _setting(indent, name, value, imported.origins[key])


def _setting(indent: str, name: str, value: Any, origin: str) -> Iterator[str]:
    if name in ("sources", "eval_sources"):
        yield f"{indent}{name}:  # {origin}\n"
        yield from (f"{indent}  - {_on_one_line(source)}\n" for source in value)
    else:
        yield f"{indent}{name}: {_on_one_line(value)}  # {origin}\n"


def _on_one_line(value: Any) -> str:
    line = to_yaml([value], default_flow_style=True, width=sys.maxsize)[1:-2]
    if "\n" in line or printable(line) != line:
        line = to_yaml([value], default_flow_style=True, width=sys.maxsize, default_style='"')[1:-2]
    return line


def _comment(text: str) -> str:
    plain = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.fill(plain, 118, initial_indent="# ", subsequent_indent="#   ") + "\n"
