"""`data.prompt` and its like: a column's name, or a template with `{column}` fields."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ftlaunch.data.json_templates import Place, json_template, json_texts
from ftlaunch.data.rows import BadRow, as_text, plain_name, structured
from ftlaunch.findings import Finding, Refusal, did_you_mean, error, nearest

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")
_NAME = re.compile(r"[^\W\d][\w .\[\]-]*")
_STEP = re.compile(r"[^.\[\]]+")
_ABSENT = object()


def cell(columns: dict[str, Any], name: str, default: Any = None) -> Any:
    """A row's value by its column's name, in any case, or by a path into it such as `answers.text[0]`."""
    if name in columns:
        return columns[name]
    by_plain_name = {plain_name(key): value for key, value in columns.items()}
    if plain_name(name) in by_plain_name:
        return by_plain_name[plain_name(name)]
    first, *steps = _STEP.findall(name) or [name]
    value = by_plain_name.get(plain_name(first), default)
    for step in steps:
        value = structured(value)
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return default
    return value


def names_in(spec: str) -> list[str]:
    """The columns that a setting may refer to, before the file's own are known."""
    return [match[1] for match in _BRACES.finditer(spec) if match[1] and _NAME.fullmatch(match[1])] or [spec]


def listed(columns: Iterable[str]) -> str:
    names = [f'"{name[:40]}"' for name in columns]
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


@dataclass(frozen=True)
class Field:
    texts: tuple[str, ...]
    """The fixed text around the names: one more than there are names."""
    names: tuple[str, ...]
    text_names: tuple[str, ...] = ()
    """Those whose numbers become strings in a template that is JSON."""

    @classmethod
    def column(cls, name: str) -> "Field":
        return cls(("", ""), (name,))

    @classmethod
    def parse(cls, key: str, spec: str, columns: list[str], file: str, *, may_be_text: bool = False) -> "Field":
        if name := _find(spec, columns):
            return cls.column(name)
        if "\n" not in spec:
            spec = spec.replace("\\n", "\n")  # A shell passes \n on as two characters.
        texts = [""]
        names = []
        unknown = []
        at = 0
        for match in _BRACES.finditer(spec):
            texts[-1] += spec[at : match.start()]
            at = match.end()
            if match[1] is None:
                texts[-1] += match[0][0] if "{{" in spec else match[0]
            elif name := _find(match[1], columns):
                names.append(name)
                texts.append("")
            elif _NAME.fullmatch(match[1]) and not (may_be_text and not nearest(match[1], columns)):
                unknown.append(match[1])
            else:
                texts[-1] += match[0]
        texts[-1] += spec[at:]
        if not (names or unknown or may_be_text):
            unknown.append(spec)
        if unknown:
            raise Refusal(*(_unknown(key, name, columns, file) for name in dict.fromkeys(unknown)))
        return cls(tuple(texts), tuple(names))

    @property
    def is_column(self) -> bool:
        return self.texts == ("", "")

    def value(self, columns: dict[str, Any], *, as_json: bool = False) -> Any:
        """A column's value as it is, or the filled template; empty where all of the template's fields are.

        With `as_json`, a template that is JSON stays valid JSON, whatever its fields hold.
        """
        if self.is_column:
            return cell(columns, self.names[0])
        values = []
        for name in self.names:
            if (value := cell(columns, name, _ABSENT)) is _ABSENT:
                raise BadRow(f'has no "{name}"', "fill them in")
            values.append(value)
        written = list(map(as_text, values))
        if values and not any(text.strip() for text in written):
            return ""
        if as_json and (template := json_template(self.texts)):
            texts, places = template
            typed: list[Place] = [
                "text" if place == "value" and name in self.text_names else place
                for name, place in zip(self.names, places, strict=True)
            ]
            return Field(texts, self.names).fill(json_texts(values, typed))
        return self.fill(written)

    def with_text_in(self, columns: Collection[str]) -> "Field":
        """Returns the same field, which writes these columns as strings if it is a template of JSON."""
        names = tuple(name for name in self.names if name in columns)
        return replace(self, text_names=names) if json_template(self.texts) else self

    def without_fixed_text(self) -> "Field":
        """The same fields with only spaces around them."""
        return self if self.is_column or not self.names else Field((" ",) * len(self.texts), self.names)

    def fill(self, values: list[str]) -> str:
        return "".join(text + value for text, value in zip(self.texts, [*values, ""], strict=True))

    def __str__(self) -> str:
        text = self.names[0] if self.is_column else self.fill([f"{{{name}}}" for name in self.names])
        text = text.replace("\n", "\\n")
        return f'"{text[:57]}..."' if len(text) > 60 else f'"{text}"'


def _find(name: str, columns: list[str]) -> str | None:
    if name in columns:
        return name
    known = {plain_name(column): column for column in reversed(columns)}
    path = re.fullmatch(r"([\w -]+)((\.\w+|\[\d+\])+)", name)
    if path and plain_name(name) not in known and plain_name(path[1]) in known:
        return known[plain_name(path[1])] + path[2]
    return known.get(plain_name(name))


def _unknown(key: str, name: str, columns: list[str], file: str) -> Finding:
    fix = did_you_mean(name, columns, "use one of those, alone or as {column} in a template", '"{}"')
    if key == "response" and all(_find(each.strip(), columns) for each in name.split(",")):
        fix = f"to learn them as one JSON object, write 'data.response=[{name}]'"
    return error(
        "data_columns",
        f'data.{key} names "{name}", which is not a column of {file}; its columns are {listed(columns)}',
        fix,
    )
