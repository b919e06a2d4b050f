"""Translates a peer's config by its tool's table, and checks the result as a launch would."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftlaunch.config.compose import check_tree, read_yaml
from ftlaunch.config.keys import all_keys, flatten
from ftlaunch.config.overrides import Tree, section_of
from ftlaunch.config.peers.job import Job, UnreadableKey, is_empty, is_off
from ftlaunch.config.peers.rules import Differs, Noted, Read, Rule, Same, Stops, Tool, find_rule
from ftlaunch.config.peers.tools import TOOLS, tool_of
from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, Refusal, did_you_mean, error, note, refuse, warning

TRUTHS = {"true": True, "false": False}
"""In quotes, which the tools read too."""
UNSET = "empty or off, here too"
LEFT_OUT = "it is not translated, and the run may differ for that"


@dataclass(frozen=True)
class Imported:
    tool: str
    settings: dict[str, Any]
    """By dotted key, in the schema's order."""
    origins: dict[str, str]
    findings: list[Finding]
    unsupported: list[str]

    @property
    def tree(self) -> Tree:
        return _tree(self.settings)


def import_config(file: Path, tool_name: str | None = None, recipe: str | None = None) -> Imported:
    given = {str(key): TRUTHS.get(str(value).lower(), value) for key, value in read_yaml(file).items()}
    if not (tool := TOOLS[tool_name] if tool_name else tool_of(given)):
        if given and given.keys() <= {field.name for field in dataclasses.fields(Config)} | {"defaults"}:
            raise refuse("import", f"{file} is a config of ftlaunch already", f"run it with `ftlaunch {file}`")
        message = f"{file} names no model, as a config of axolotl, LLaMA-Factory or trl would"
        raise refuse("import", message, "add base_model or model_name_or_path")
    if recipe and tool.name != "trl":
        raise refuse("usage", f"--recipe is for trl, and {file} is a config of {tool.name}", "leave it out")
    job = _translated(tool, file, given | ({"recipe": recipe} if recipe else {}))
    job.settings = {key: _as_written(key, value) for key, value in job.settings.items()}
    if not job.obstacles:
        _validate(job)
    origins = {key: ", ".join(_in_file(job, theirs)) for key, theirs in job.origins.items()}
    ours = flatten(dataclasses.asdict(Config()))
    settings = {
        key: job.settings[key]
        for key in sorted(job.settings, key=_place_in_schema)
        if origins[key] or key == "recipe" or job.settings[key] != ours.get(key)
    }
    return Imported(
        tool=tool.name,
        settings=settings,
        origins={key: origins[key] or f"{tool.name}'s default" for key in settings},
        findings=_findings(job),
        unsupported=list(dict.fromkeys(key for keys in job.obstacles.values() for key in keys)),
    )


def _translated(tool: Tool, file: Path, given: dict[str, Any]) -> Job:
    stated = {key: value for key, value in given.items() if value is not None or key in tool.meaningful_nulls}
    job = Job(file, given, {**tool.defaults(given, file), **stated})
    rules = {key: tool.rule_for(key) for key in given | job.values}
    for key, rule in rules.items():
        value = job.values.get(key)
        if is_empty(value) or isinstance(rule, Read):
            continue
        if rule:
            _guarded(job, [key], _apply, job, key, value, rule)
        else:
            _unknown(job, tool, key)
    for function in tool.readers:
        keys = [key for key, rule in rules.items() if isinstance(rule, Read) and rule.function is function]
        _guarded(job, [key for key in keys if given.get(key) is not None], function, job)
    _report_nested_keys(job, tool)
    _report_other_keys(job)
    return job


def _unknown(job: Job, tool: Tool, key: str) -> None:
    known = (name for names in tool.table for name in names.split() if "*" not in name)
    hint = did_you_mean(key, known, "remove it if it has no effect")
    if tool.ignores_unknown_keys:
        job.differs(key, f"it is left out, as {tool.name} leaves out keys that it does not know; {hint}")
    elif job.values[key] is False:
        job.differs(key, f"ftlaunch does not know this key, and leaves it out since it is switched off; {hint}")
    else:
        job.stop(key, "ftlaunch does not know this key", hint)


def _report_nested_keys(job: Job, tool: Tool) -> None:
    """Applies a rule to each key that is left in a mapping that was opened. Without a rule, it stops the import."""
    for section in job.opened:
        for name, value in section.unread.items():
            key = f"{section.name}.{name}"
            if is_empty(value):
                job.note(key, UNSET)
            elif rule := find_rule(tool.nested_table, key):
                _apply(job, key, value, rule)
            else:
                job.stop(key, "ftlaunch does not know this key here", "remove it if it has no effect")


def _report_other_keys(job: Job) -> None:
    """Reports each of the file's keys that no setting comes from, and that no finding names."""
    said = (job.origins, job.notes, job.differences, job.obstacles)
    accounted = {key.partition(".")[0] for each in said for keys in each.values() for key in keys}
    for key, value in job.given.items():
        if key in accounted:
            continue
        if is_off(value):
            job.note(key, UNSET)
        elif not job.obstacles:  # A reader that has stopped may not have come to it.
            job.differs(key, LEFT_OUT)


def _guarded(job: Job, keys: list[str], function: Any, *arguments: Any) -> None:
    """Runs a rule, which takes values to be of the kinds that the tool accepts."""
    opened = len(job.opened)
    try:
        function(*arguments)
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, OSError) as problem:
        del job.opened[opened:]
        detail = f"it lacks {problem}" if isinstance(problem, KeyError) else problem
        for key in [problem.key] if isinstance(problem, UnreadableKey) else keys or ["the file"]:
            job.stop(key, f"a value cannot be read ({detail})", "correct it, so that the tool itself would take it")


def _apply(job: Job, key: str, value: Any, rule: Rule) -> None:
    match rule:
        case Same():
            job.set(rule.ours, rule.convert(value), key)
        case Noted():
            job.note(key, rule.text + (f" (see {rule.ours})" if rule.ours else ""))
        case Differs() | Stops() if value in rule.unless or (is_off(value) and False in rule.unless):
            job.note(key, "ftlaunch does the same")
        case Differs():
            job.differs(key, rule.how)
        case Stops():
            job.stop(key, f"ftlaunch lacks {rule.lacks}")


def _in_file(job: Job, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.partition(".")[0] in job.given]


def _validate(job: Job) -> None:
    try:
        check_tree(_tree(job.settings))
    except Refusal as refusal:
        for finding in refusal.findings:
            named = [ours for ours in job.settings if ours in f"{finding.message} {finding.fix}"] or ["recipe"]
            for key in _in_file(job, (key for ours in named for key in job.origins.get(ours, ()))) or ["the file"]:
                job.stop(key, finding.message, f"change it to the effect of: {finding.fix}")


def _findings(job: Job) -> list[Finding]:
    def said(keys: list[str], text: str) -> str:
        return f"{', '.join(dict.fromkeys(keys))}: {text}"

    return [
        *(note("not_needed", said(keys, text)) for text, keys in job.notes.items()),
        *(warning("differs", said(keys, how)) for how, keys in job.differences.items()),
        *(
            error(
                "unsupported",
                said(keys, why),
                fix or "keep this job in its tool, or remove the key and train without it",
            )
            for (why, fix), keys in job.obstacles.items()
        ),
    ]


def _as_written(key: str, value: Any) -> Any:
    """Escapes `${`, which is plain text to the other tools."""
    if key in all_keys() and all_keys()[key].metadata.get("verbatim"):
        return value
    if isinstance(value, list):
        return [_as_written(key, each) for each in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _place_in_schema(key: str) -> int:
    known = list(all_keys())
    return known.index(key if key in known else key.partition(".")[0])


def _tree(settings: dict[str, Any]) -> Tree:
    tree: Tree = {}
    for key, value in settings.items():
        section, name = section_of(tree, key)
        section[name] = value
    return tree
