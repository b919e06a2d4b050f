"""Counts bad and changed rows by file and kind, and words them as findings."""

from dataclasses import dataclass, field

from ftlaunch.data.lengths import LengthLimit
from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.rows import BadRow
from ftlaunch.findings import Finding, error, note, warning

_SHOWN_LINES = 5
_SHOWN_FINDINGS = 20
_LONGER = "{longer}"
_SHOWN_NAMES = 8
Event = tuple[int, int, BadRow | set[str]]
"""A file's number, a line, and what is wrong with that row or is remarked on it. A remark is `KEY` or `KEY:NAME`."""
# Key: how to report it, code, what the row does, and the fix.
REMARKS = {
    "prompt_cut": (warning, "data_cut", "is over {limit:,} tokens, so the middle of the prompt is cut", _LONGER),
    "answer_cut": (
        warning,
        "data_answer_cut",
        "has an answer too long for {limit:,} tokens; it is cut, and learned without an end token",
        _LONGER,
    ),
    "too_long": (warning, "data_too_long", "is over {limit:,} tokens and left out", _LONGER),
    "too_short": (warning, "data_too_short", "is under data.min_length and left out", ""),
    "prompt_end_cut": (warning, "data_cut", "is over {limit:,} tokens, so the end of the prompt is cut", _LONGER),
    "text_cut": (warning, "data_cut", "is over {limit:,} tokens, so the end is cut", _LONGER),
    "text_split": (note, "data_text_split", "is over {limit:,} tokens and split into several examples", ""),
    "special_text": (
        warning,
        "data_special_tokens",
        "has special-token text, which is kept as ordinary text",
        "unless the model is to spell it out, remove it; or list it in tokenizer.add_tokens to make it the token",
    ),
    "end_token": (
        note,
        "data_end_token",
        "has an end token after the answer; it is dropped for the template's own",
        "",
    ),
    "special_tokens": (warning, "data_special_tokens", "has special-token text, which is read as those tokens", ""),
    "unknown_token": (
        warning,
        "data_unknown_token",
        "has characters in the answer that the tokenizer lacks, so the model cannot write them",
        "add them with tokenizer.add_tokens, or choose another model",
    ),
    "undesirable": (
        warning,
        "data_undesirable",
        'is marked as a bad answer ("{names}" is false) and left out',
        "recipe=kto learns from those too; if that column says something else about the rows, set data.verdict=none",
    ),
    "tie": (warning, "data_tie", 'is a tie, by "{names}", and left out', ""),
    "image_changed": (note, "data_image_changed", "has an image that is {names}", ""),
    "lost_text": (
        warning,
        "data_lost_text",
        "has text in the answer that the tokenizer drops or changes, so the model cannot write it: {names}",
        "choose a model whose tokenizer keeps it, or write it another way",
    ),
    "unknown_key": (
        warning,
        "data_unknown_key",
        "has keys in messages that are not read: {names}",
        'move what the model should see into "content"; "weight": 0 leaves an answer unlearned',
    ),
    "flagged_prompt": (
        note,
        "data_flagged_prompt",
        "has a flag to learn a turn that is not the assistant's; only data.train_on=all learns those",
        "",
    ),
    "json_answer": (
        note,
        "data_json_answer",
        "has a list or an object as the answer, which is learned as JSON",
        "to learn a part of it, give its path, as in data.response='COLUMN.KEY[0]'",
    ),
    "two_answers": (
        warning,
        "data_two_answers",
        "has a conversation that ends with its own answer, which is learned in place of {names}",
        "to learn that column, end the conversation with the user's turn",
    ),
    "after_answer": (note, "data_after_answer", "has messages after the last learned answer, which are left out", ""),
    "unlearned_answer": (note, "data_unlearned_answer", "has an answer that is seen but not learned: {names}", ""),
    "turn_restored": (
        note,
        "data_turn_restored",
        "has an earlier answer whose reasoning, text or stop token the chat template drops; it is learned with them",
        "",
    ),
    "text_beside_call": (
        note,
        "data_text_beside_call",
        "has text beside a tool call, which the chat template drops or moves; it is learned before the call",
        "",
    ),
}


@dataclass
class _Group:
    first: BadRow | None
    count: int = 0
    lines: list[int] = field(default_factory=list)
    names: set[str] = field(default_factory=set)

    def sentence(self, reader: Reader, total: int, predicate: str) -> str:
        verb, _, rest = predicate.partition(" ")
        if self.count > 1:
            verb = {"is": "are", "has": "have"}[verb]
        where = f"{reader.unit}{'s' * (self.count > 1)} {', '.join(map(str, self.lines))}"
        where += ", ..." if self.count > len(self.lines) else ""
        if self.first and self.first.detail:
            where += f"{'; the first' * (self.count > 1)}: {self.first.detail}"
        return f"{self.count:,} of {total:,} rows in {reader.name} {verb} {rest} ({where})"


@dataclass
class Counts:
    skipped: int = 0
    cut: int = 0
    cut_answers: int = 0
    groups: dict[tuple[int, str], _Group] = field(default_factory=dict)
    """By a file's number and a problem or a remark."""


class Tally:
    def __init__(self) -> None:
        self.counts = Counts()
        """A pass that goes on after a kill puts back those that it had saved."""
        self._files: list[tuple[Reader, int]] = []

    def add_file(self, reader: Reader, rows: int) -> None:
        self._files.append((reader, rows))

    def add(self, events: list[Event]) -> None:
        for file, line, event in events:
            if isinstance(event, BadRow):
                self.counts.skipped += 1
                self._count(file, line, event.problem, event)
                continue
            remarks = [remark.partition(":") for remark in sorted(event)]
            groups = {key: self._count(file, line, key, None) for key in dict.fromkeys(each[0] for each in remarks)}
            for key, _, name in remarks:
                if len(groups[key].names) < _SHOWN_NAMES:
                    groups[key].names.add(name)
            self.counts.skipped += bool(groups.keys() & {"undesirable", "tie", "too_long", "too_short"})
            self.counts.cut += bool(groups.keys() & {"prompt_cut", "prompt_end_cut", "answer_cut", "text_cut"})
            self.counts.cut_answers += "answer_cut" in groups

    def _count(self, file: int, line: int, key: str, problem: BadRow | None) -> _Group:
        groups = self.counts.groups
        group = groups.get((file, key)) or groups.setdefault((file, key), _Group(problem))
        group.count += 1
        if len(group.lines) < _SHOWN_LINES:
            group.lines.append(line)
        return group

    def findings(self, *, skip: bool, limit: LengthLimit, encoded: int = 0) -> list[Finding]:
        """Words the counts. `encoded` rows gave examples."""
        findings = []
        for (file, key), group in self.counts.groups.items():
            if group.first is None:
                report, code, predicate, fix = REMARKS[key]
                message = group.sentence(
                    *self._files[file], predicate.format(limit=limit.tokens, names=", ".join(sorted(group.names)))
                )
                fix = fix.format(longer=limit.advice)
                if key == "answer_cut" and group.count > 1 and self.counts.cut_answers >= encoded:
                    findings.append(error(code, f"no answer is left whole: {message}", fix))
                else:
                    findings.append(report(code, message, fix))
            elif skip:
                findings.append(warning("bad_rows", f"skipped: {group.sentence(*self._files[file], key)}"))
            else:
                fix = f"{group.first.fix}, or leave them out with data.on_bad_rows=skip"
                findings.append(error("bad_rows", group.sentence(*self._files[file], key), fix))
        if len(findings) > _SHOWN_FINDINGS:
            findings.sort(key=lambda finding: ("error", "warning", "note").index(finding.level))
            more = f"{len(findings) - _SHOWN_FINDINGS:,} more findings about rows are not shown"
            return [*findings[:_SHOWN_FINDINGS], note("data_more", more)]
        return findings
