"""Joins the user's rows with their answers."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ftlaunch.findings import Finding, note, warning
from ftlaunch.prediction.tables.originals import Cells, Original, numbered_name


class Answer(NamedTuple):
    file: int
    """Which of the originals its row is in."""
    line: int
    values: dict[str, Any]


class AnsweredTable:
    """One pass finds the columns. No row is kept in memory.

    `added` has the type of each column of the answers. `answers` yields them in the rows' order, as often as it is
    called; an empty row has none.
    """

    def __init__(
        self, originals: list[Original], added: dict[str, type], answers: Callable[[], Iterator[Answer]]
    ) -> None:
        self.originals = originals
        self.added = added
        self.answers = answers
        self.row_count = 0
        self.cell_count = 0
        self._empty_rows = 0
        self._first_empty = ""
        own: dict[str, None] = {}
        for original in originals:
            for line, cells in original.rows():
                own |= dict.fromkeys(cells)
                self._count(original, line, cells)
        self._renamed = {name: numbered_name(name, own) for name in added if name in own}
        self.columns = [*map(self.name_of, own), *added]

    def _count(self, original: Original, line: int, cells: Cells) -> None:
        self.row_count += 1
        self.cell_count += len(cells)
        if original.reader.table and all(value is None or not str(value).strip() for value in cells.values()):
            self._empty_rows += 1
            self._first_empty = self._first_empty or f"{original.reader.name} {original.reader.unit} {line}"

    def name_of(self, column: str) -> str:
        """A column of the user's makes way if the answers take its name."""
        return self._renamed.get(column, column)

    def new_names(self, original: Original) -> dict[int, str]:
        """The cells of a table's header that change, by their position from 0."""
        assert original.reader.table
        names = zip(original.reader.table.header, map(self.name_of, original.header), strict=True)
        return {position: new for position, (old, new) in enumerate(names) if new != old}

    def findings(self) -> list[Finding]:
        renamed = dict.fromkeys(self._renamed.values())
        for original in self.originals:
            if original.reader.table:
                renamed |= dict.fromkeys(self.new_names(original).values())
        findings = [note("data_columns", f'a column whose name is taken becomes "{name}"') for name in renamed]
        if self._empty_rows:
            others = f"; the same goes for {self._empty_rows - 1:,} more" if self._empty_rows > 1 else ""
            findings.append(warning("data_rows", f"{self._first_empty} is empty, and so has no prediction{others}"))
        return findings

    def rows(self) -> Iterator[tuple[Cells, dict[str, Any]]]:
        """Yields each row's own cells, and its answer's."""
        answers = AnswerQueue(self.answers())
        for file, original in enumerate(self.originals):
            for line, cells in original.rows():
                own = {self.name_of(name): value for name, value in cells.items()}
                yield own, dict.fromkeys(self.added) | answers.take(line, file)
        answers.check_all_taken()


class AnswerQueue:
    """Gives each answer only to the row that it was made for."""

    def __init__(self, answers: Iterator[Answer]) -> None:
        self._answers = answers
        self._next = next(answers, None)

    def take(self, line: int, file: int = 0) -> dict[str, Any]:
        answer = self._next
        if not answer or (answer.file, answer.line) != (file, line):
            return {}
        self._next = next(self._answers, None)
        return answer.values

    def check_all_taken(self) -> None:
        assert self._next is None, f"no row took the answer to line {self._next.line}"
