"""Warns of data that cannot teach, because rows with the same prompt want different answers."""

import shlex
from itertools import compress, islice

import numpy as np

from ftlaunch.data.advice import is_content, is_judgement, text_path
from ftlaunch.data.detection import RESPONSES
from ftlaunch.data.fields import cell, listed
from ftlaunch.data.layout import Layout
from ftlaunch.data.row_keys import Keys
from ftlaunch.data.rows import plain_name
from ftlaunch.data.scan import File
from ftlaunch.findings import Finding, warning

_COMPARED_ROWS = 2000
_NOTABLE_SHARE = 0.1


def check_prompts(file: File, prompts: Keys, contents: Keys) -> list[Finding]:
    """Takes the hashes of the file's rows."""
    layout = file.layout
    good = contents != 0
    if layout is None or layout.is_text:
        return []
    distinct, answers = np.unique(prompts[np.unique(contents, return_index=True)[1]], return_counts=True)
    conflicting = good & np.isin(prompts, distinct[answers > 1])
    count = int(conflicting.sum())
    rows = int(good.sum())
    name = file.reader.name
    if count <= _NOTABLE_SHARE * rows:
        return []
    columns = _telling_columns(file, layout, conflicting.tolist(), prompts[conflicting], contents[conflicting])
    if np.count_nonzero(distinct) == 1:
        message = f"all {rows:,} rows of {name} have the same prompt, so the model cannot tell which answer is wanted"
    elif columns:
        message = f"{count:,} of {rows:,} rows in {name} share their prompt with a row that has another answer"
    else:
        return []
    if columns:
        message += f"; they differ in {listed(columns)}, which the model does not see"
    return [warning("data_same_prompt", message, _fix(layout, [text_path(file.columns[each]) for each in columns]))]


def _telling_columns(file: File, layout: Layout, wanted: list[bool], prompts: Keys, contents: Keys) -> list[str]:
    """The unused columns that, with the prompt, settle the answer in nearly all of the wanted rows."""
    answer_names = {name for group in RESPONSES for name in group}
    columns = [file.columns[name] for name in layout.unused if plain_name(name) not in answer_names]
    names = [column.name for column in columns if is_content(column) and not is_judgement(column)]
    answers: dict[str, dict[tuple[int, int], set[int]]] = {name: {} for name in names}
    records = islice(compress(file.records(), wanted), _COMPARED_ROWS if names else 0)
    seen = set()
    for (_, row), prompt, content in zip(records, prompts, contents, strict=False):
        seen.add((prompt, content))
        assert isinstance(row, dict)
        for name in names:
            answers[name].setdefault((prompt, hash(repr(cell(row, name)))), set()).add(content)
    doubts = len(seen) - len({prompt for prompt, _ in seen})
    return [name for name in names if sum(len(each) - 1 for each in answers[name].values()) < _NOTABLE_SHARE * doubts]


def _fix(layout: Layout, columns: list[str]) -> str:
    if not columns or layout.is_conversation or layout.prompt is None:
        return "put what tells the rows apart into their prompts"
    own = layout.prompt.fill([f"{{{name}}}" for name in layout.prompt.names])
    template = "\n\n".join([own, *(f"{{{name}}}" for name in (layout.context, columns[0]) if name)])
    return "show it to the model with data.prompt=" + shlex.quote(template.replace("\n", "\\n"))
