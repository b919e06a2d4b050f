"""Counts bad and changed rows by file and kind, and words them as findings."""

from dataclasses import dataclass, field

from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.rows import BadRow
from ftlaunch.findings import Finding, error, note, warning

_SHOWN_LINES = 5
_SHOWN_FINDINGS = 20
_LONGER = "{longer}"
# Key: how to report it, code, what the row does, and the fix.
REMARKS = {
    "prompt_cut": (warning, "data_cut", "is over {limit:,} tokens, so the middle of the prompt is cut", _LONGER),
    "answer_cut": (
        warning,
        "data_answer_cut",
        "has an answer too long for {limit:,} tokens; it is cut, and learned without an end token",
        _LONGER,
    ),
    "text_split": (note, "data_text_split", "is over {limit:,} tokens and split into several examples", ""),
    "special_text": (warning, "data_special_tokens", "has special-token text, which is kept as ordinary text", ""),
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
        'is marked as a bad answer ("label" is false) and left out',
        "to learn them anyway, remove that column",
    ),
}


@dataclass
class _Group:
    reader: Reader
    first: BadRow | None
    count: int = 0
    lines: list[int] = field(default_factory=list)

    def sentence(self, total: int, predicate: str) -> str:
        verb, _, rest = predicate.partition(" ")
        if self.count > 1:
            verb = {"is": "are", "has": "have"}[verb]
        where = f"{self.reader.unit}{'s' * (self.count > 1)} {', '.join(map(str, self.lines))}"
        where += ", ..." if self.count > len(self.lines) else ""
        if self.first and self.first.detail:
            where += f"{'; the first' * (self.count > 1)}: {self.first.detail}"
        return f"{self.count:,} of {total:,} rows in {self.reader.name} {verb} {rest} ({where})"


class Tally:
    def __init__(self) -> None:
        self.totals: dict[int, int] = {}
        """Rows in each file, by the file's number."""
        self.skipped = self.cut = self._whole_answers = 0
        self._groups: dict[tuple[int, str], _Group] = {}

    def bad(self, file: int, reader: Reader, line: int, problem: BadRow) -> None:
        self.skipped += 1
        self._add(file, reader, line, problem.problem, problem)

    def remark(self, file: int, reader: Reader, line: int, remarks: set[str]) -> None:
        self.skipped += "undesirable" in remarks
        self.cut += "prompt_cut" in remarks or "answer_cut" in remarks
        self._whole_answers += "answer_cut" not in remarks
        for remark in sorted(remarks):
            self._add(file, reader, line, remark, None)

    def _add(self, file: int, reader: Reader, line: int, key: str, problem: BadRow | None) -> None:
        group = self._groups.get((file, key)) or self._groups.setdefault((file, key), _Group(reader, problem))
        group.count += 1
        if len(group.lines) < _SHOWN_LINES:
            group.lines.append(line)

    def findings(self, *, skip: bool, limit: int, longer: str) -> list[Finding]:
        """`longer` is the fix for rows over `limit` tokens."""
        findings = []
        for (file, key), group in self._groups.items():
            if group.first is None:
                report, code, predicate, fix = REMARKS[key]
                message = group.sentence(self.totals[file], predicate.format(limit=limit))
                fix = fix.format(longer=longer)
                if key == "answer_cut" and group.count > 1 and not self._whole_answers:
                    findings.append(error(code, f"no answer is left whole: {message}", fix))
                else:
                    findings.append(report(code, message, fix))
            elif skip:
                findings.append(warning("bad_rows", f"skipped: {group.sentence(self.totals[file], key)}"))
            else:
                fix = f"{group.first.fix}, or leave them out with data.on_bad_rows=skip"
                findings.append(error("bad_rows", group.sentence(self.totals[file], key), fix))
        if len(findings) > _SHOWN_FINDINGS:
            findings.sort(key=lambda finding: ("error", "warning", "note").index(finding.level))
            more = f"{len(findings) - _SHOWN_FINDINGS:,} more findings about rows are not shown"
            return [*findings[:_SHOWN_FINDINGS], note("data_more", more)]
        return findings
