"""Builds a file's layout from `data.columns`, with which nothing is detected and no other column is read."""

from dataclasses import replace

from ftlaunch.config.schema import SourceConfig
from ftlaunch.config.tasks import ExampleKind
from ftlaunch.data.chat.speakers import Speakers
from ftlaunch.data.columns import Column
from ftlaunch.data.fields import Field, listed
from ftlaunch.data.layout import Layout
from ftlaunch.data.rows import plain_name
from ftlaunch.findings import Finding, did_you_mean, note, refuse


def named_layout(
    settings: SourceConfig, columns: dict[str, Column], file: str, kind: ExampleKind, *, takes_margin: bool = False
) -> tuple[Layout, list[Finding]]:
    """Returns the layout, and a note on the columns that it leaves out. `data.prompt` and its like come first."""
    layout = _Named(settings, columns, file).layout(kind)
    if takes_margin and "margin" in columns:
        layout = replace(layout, margin="margin")
    unused = tuple(name for name in columns if name not in layout.columns and "." not in name)
    if not unused or kind == "prompts":
        return layout, []
    message = f"{file}: the model does not see {listed(unused)}"
    return replace(layout, unused=unused), [note("data_unused_columns", message, "data.columns names those it sees")]


class _Named:
    def __init__(self, settings: SourceConfig, columns: dict[str, Column], file: str) -> None:
        self._settings = settings
        self._columns = columns
        self._file = file

    def layout(self, kind: ExampleKind) -> Layout:
        if kind == "responses" and (token_ids := self._column("input_ids")):
            return Layout(
                response=Field.column(token_ids), premade="tokens", labels=self._column("labels"), is_text=True
            )
        if kind == "responses" and (segments := self._column("segments")):
            return Layout(response=Field.column(segments), premade="segments", is_text=True)
        prompt = self._field("prompt")
        response = None if kind == "prompts" else self._field("response")
        rejected = self._field("rejected") if kind in ("pairs", "verdicts") else None
        verdict = self._column("verdict") if kind == "verdicts" else None
        has_exchange = prompt and (response or kind == "prompts")
        messages = None if has_exchange else self._field("messages")
        is_complete = {"pairs": rejected and response, "verdicts": rejected or verdict}.get(kind, True)
        if is_complete and (has_exchange or messages or (response and kind != "responses")):
            layout = self._with_prompt(messages or prompt, is_conversation=bool(messages))
            return replace(layout, response=response, rejected=rejected, verdict=verdict)
        if kind == "responses" and (text := response if self._settings.response else self._field("text")):
            return Layout(response=text, is_text=True)
        wanted = ", ".join(spec.rstrip("?") for spec in self._settings.columns.values())
        message = f"{self._file} lacks the columns for this recipe: it has {listed(self._columns)}, and not {wanted}"
        raise refuse("data_columns", message, "name them with data.prompt=COLUMN data.response=COLUMN")

    def _with_prompt(self, prompt: Field | None, *, is_conversation: bool) -> Layout:
        settings = self._settings
        context = None if is_conversation else self._column("input")
        with_context = self._parsed("prompt_with_input") if context else None
        return Layout(
            prompt=prompt,
            is_conversation=is_conversation,
            context=context,
            prompt_with_context=with_context,
            system=self._parsed("system"),
            system_column=self._column("system"),
            history=self._column("history"),
            tools=self._column("tools"),
            images=self._column("images"),
            reads_image_tags=False,
            speakers=Speakers(settings.message_keys, settings.roles),
            takes_text_as_is=settings.own_template == "none",
        )

    def _field(self, role: str) -> Field | None:
        if given := self._parsed(role) if role in ("prompt", "response", "rejected") else None:
            return given
        name = self._column(role)
        return Field.column(name) if name else None

    def _parsed(self, key: str) -> Field | None:
        spec = getattr(self._settings, key)
        return Field.parse(key, spec, list(self._columns), self._file, may_be_text=key == "system") if spec else None

    def _column(self, role: str) -> str | None:
        """Returns the first of the role's columns that the file has. Only a spec that ends in `?` may have none."""
        own = getattr(self._settings, role) if role in ("images", "verdict") else None
        spec = own or self._settings.columns.get(role)
        if not spec or spec == "none":
            return None
        is_optional = spec.endswith("?")
        present = {plain_name(name): name for name, each in self._columns.items() if each.kinds or not is_optional}
        names = spec.removesuffix("?").split("|")
        found = next((present[plain_name(name)] for name in names if plain_name(name) in present), None)
        if found or is_optional:
            return found
        message = f'data.columns.{role} names "{spec}", which {self._file} lacks; it has {listed(self._columns)}'
        fix = did_you_mean(names[0], self._columns, f"correct data.columns.{role}", f"data.columns.{role}={{}}")
        raise refuse("data_columns", message, fix)
