"""Works out which columns of a file hold the prompt, the answer and the rest."""

import re
import shlex
from typing import Any

from ftlaunch.config.schema import SourceConfig
from ftlaunch.config.tasks import ExampleKind
from ftlaunch.data.fields import Field, listed, names_in
from ftlaunch.data.layout import Layout
from ftlaunch.data.rows import as_text, plain_name
from ftlaunch.findings import Refusal, refuse

# In each tuple of groups, a name from an earlier group wins, and two names from the same group are ambiguous.
CONVERSATIONS = (("messages", "conversations", "conversation"), ("chat", "turns", "dialog", "dialogue"))
PROMPTS = (
    ("prompt", "instruction", "question", "query", "problem"),
    ("input", "inputs", "input_text", "user", "human", "q", "request", "source_text", "src"),
    ("text", "dialogue", "document", "article", "sentence", "message", "utterance", "review", "content"),
    ("source", "context"),
)
RESPONSES = (
    ("completion", "response", "answer", "output", "target", "reply", "assistant", "solution"),
    ("outputs", "targets", "output_text", "target_text", "a", "tgt", "bot"),
    ("summary", "highlights", "translation"),
    ("label_text", "label_name"),
    ("label", "category", "intent", "class", "sentiment"),
)
CHOSEN = (("chosen", "chosen_response", "response_chosen", "preferred"),)
REJECTED = (("rejected", "rejected_response", "response_rejected", "dispreferred"),)
TEXTS = (("text",), ("content", "document", "body"))
CONTEXTS = ("input", "context", "passage")
SYSTEMS = ("system", "system_prompt", "system_message")
_KNOWN = {name for groups in (CONVERSATIONS, PROMPTS, RESPONSES, CHOSEN, TEXTS) for group in groups for name in group}
_METADATA = re.compile(r"(^|_)(id|idx|index|url|timestamp|date|source|meta|metadata|title|author|lang|language|path)$")

Groups = tuple[tuple[str, ...], ...]


def is_header(settings: SourceConfig, cells: list[str]) -> bool:
    """Whether a row of a table has the names that the settings ask for, or ones that detection knows."""
    names = {plain_name(cell) for cell in cells if len(cell) < 200}
    wanted = {plain_name(name) for spec in (settings.prompt, settings.response) if spec for name in names_in(spec)}
    if wanted:
        return wanted <= names
    known = names & _KNOWN
    return len(known) > 1 or any(len(name) > 1 for name in known)


def detect_layout(settings: SourceConfig, rows: list[dict[str, Any]], file: str, kind: ExampleKind) -> Layout:
    """`rows` are the file's first."""
    return _Detector(settings, rows, file, kind).layout()


class _Detector:
    def __init__(self, settings: SourceConfig, rows: list[dict[str, Any]], file: str, kind: ExampleKind) -> None:
        self.settings, self.rows, self.file, self.kind = settings, rows, file, kind
        self.columns = list(dict.fromkeys(name for row in rows for name in row))
        self.free: dict[str, str] = {}
        for name in self.columns:
            self.free.setdefault(plain_name(name), name)

    def layout(self) -> Layout:
        prompt, response, rejected, system = self._given()
        if not response:
            rejected = rejected or self._pick(REJECTED, "rejected")
            response = self._pick(CHOSEN, "response") if rejected else None
        elif self.kind == "pairs":
            rejected = rejected or self._pick(REJECTED, "rejected")
        system_column = self._take(SYSTEMS)
        tools = self._take(("tools", "functions"))
        conversation = None if prompt else self._conversation()
        context = history = verdict = None
        if not prompt and not conversation:
            prompt = self._pick(PROMPTS, "prompt")
            if prompt and plain_name(prompt.names[0]) in PROMPTS[0]:
                context = self._take(CONTEXTS)
        if conversation or any(name in self.free for name in RESPONSES[0]):
            verdict = self._verdict()
        if not response:
            # Beside a conversation, a "label" or "category" describes it and is not its answer.
            response = self._pick(RESPONSES[:1] if conversation else RESPONSES, "response")
        if prompt:
            history = self._take(("history",))

        if self.kind == "pairs" and not (response and rejected):
            raise refuse(
                "data_columns",
                f"DPO needs a better and a worse answer in each row, and {self.file} has {listed(self.columns)}",
                "name their columns with data.response=COLUMN data.rejected=COLUMN, or use recipe=sft_lora",
            )
        if not conversation and not rejected and not (prompt and (response or self.kind == "prompts")):
            return self._raw_text(prompt, response)
        if rejected and not response:
            raise self._unclear("the better answer", prompt, None)
        return Layout(
            prompt=conversation or prompt,
            is_conversation=conversation is not None,
            response=response,
            rejected=rejected,
            system=system,
            system_column=system_column,
            context=context,
            history=history,
            tools=tools,
            verdict=verdict,
            unused=tuple(self.free.values()),
        )

    def _given(self) -> list[Field | None]:
        fields: list[Field | None] = []
        findings = []
        for key in ("prompt", "response", "rejected", "system"):
            spec = getattr(self.settings, key)
            try:
                fields.append(spec and Field.parse(key, spec, self.columns, self.file, may_be_text=key == "system"))
            except Refusal as refusal:
                findings += refusal.findings
        if findings:
            raise Refusal(*findings)
        for name in (name for field in fields if field for name in field.names):
            self.free.pop(plain_name(name.partition(".")[0].partition("[")[0]), None)
            self.free.pop(plain_name(name), None)
        return [field or None for field in fields]

    def _take(self, names: tuple[str, ...]) -> str | None:
        return next((self.free.pop(name) for name in names if name in self.free), None)

    def _pick(self, groups: Groups, key: str) -> Field | None:
        for group in groups:
            found = [self.free[name] for name in group if name in self.free]
            if self.kind == "prompts" and key == "response" and "answer" in map(plain_name, found):
                found = [self.free["answer"]]  # Beside a worked "solution", it is what rewards compare with.
            if len(found) > 1:
                raise refuse(
                    "data_columns",
                    f"{self.file} has more than one column that could be the {key}: {listed(found)}; "
                    f"its columns are {listed(self.columns)}",
                    f"choose one, as in data.{key}={shlex.quote(found[0])}, or join them in a template with "
                    "{column} fields",
                )
            if found:
                return Field.column(self.free.pop(plain_name(found[0])))
        return None

    def _values(self, column: str) -> list[Any]:
        return [row[column] for row in self.rows if row.get(column) not in (None, "")]

    def _conversation(self) -> Field | None:
        for name in (name for group in CONVERSATIONS for name in group if name in self.free):
            values = self._values(self.free[name])
            if any(as_text(value).lstrip().startswith("[") and "{" in as_text(value)[:20] for value in values):
                return Field.column(self.free.pop(name))
        return None

    def _verdict(self) -> str | None:
        """The true-or-false column of unpaired preference data, which says whether the answer is a good one."""
        values = self._values(self.free["label"]) if "label" in self.free else []
        if values and all(as_text(value).lower() in ("true", "false") for value in values):
            return self.free.pop("label")
        return None

    def _raw_text(self, prompt: Field | None, response: Field | None) -> Layout:
        text = None
        if self.kind == "responses" and not self.settings.prompt:
            if self.settings.response:
                text = response
            elif not response:
                named = prompt and any(plain_name(prompt.names[0]) in group for group in TEXTS)
                text = prompt if named else None if prompt else self._pick(TEXTS, "response")
        if text is None:
            raise self._unclear("the answer" if prompt else "the prompt", prompt, response)
        others = [name for key, name in self.free.items() if not _METADATA.search(key)]
        if not self.settings.response and 0 < len(others) < 3:
            own, other = shlex.quote(text.names[0]), shlex.quote(others[0])
            raise refuse(
                "data_columns",
                f"cannot tell whether {self.file} is raw text or has answers; its columns are {listed(self.columns)}",
                f"to learn answers, add data.prompt={own} data.response={other}; for raw text, data.response={own}",
            )
        return Layout(response=text, is_text=True, unused=tuple(self.free.values()))

    def _unclear(self, missing: str, prompt: Field | None, response: Field | None) -> Refusal:
        spare = list(self.free.values())
        likely = [name for name in spare if plain_name(name).rstrip("0123456789_") in _KNOWN] or spare
        guesses = iter([*(name for name in likely if len(name) < 40), "COLUMN", "COLUMN"])
        keys = [key for key, field in (("prompt", prompt), ("response", response)) if field is None]
        fix = "name it, as in " + " ".join(f"data.{key}={shlex.quote(next(guesses))}" for key in keys)
        if not set(map(plain_name, self.columns)) & _KNOWN:
            fix += "; a table needs a header row with the columns' names"
        message = f"cannot tell which column of {self.file} is {missing}; its columns are {listed(self.columns)}"
        if taken := [name for name in self.columns if name in names_in(self.settings.system or "")]:
            message += f", of which data.system already uses {listed(taken)}"
        return refuse("data_columns", message, fix)
