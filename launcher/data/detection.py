"""Works out which columns of a file hold the prompt, the answer and the rest."""

import re
import shlex
from dataclasses import replace

from ftlaunch.config.schema import SourceConfig
from ftlaunch.config.tasks import ExampleKind
from ftlaunch.data.advice import METADATA, is_content, is_judgement, suggestions, text_path
from ftlaunch.data.columns import CONVERSATIONS, Column
from ftlaunch.data.fields import Field, listed, names_in
from ftlaunch.data.judgements import (
    KTO_VERDICT_COLUMNS,
    VERDICT_COLUMNS,
    WINNER_COLUMNS,
    Winner,
    holds_verdicts,
    named_winner,
    shown_values,
    twin_columns,
    verdict_of,
)
from ftlaunch.data.layout import Layout
from ftlaunch.data.premade import ATTENTION_MASK, LOSS_MASKS
from ftlaunch.data.rows import plain_name
from ftlaunch.findings import Finding, Refusal, note, refuse, warning

# In each tuple of groups, a name from an earlier group wins, and two names from the same group are ambiguous.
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
CHOSEN = (("chosen", "chosen_response", "response_chosen", "preferred", "preferred_output"), ("chosen_messages",))
REJECTED = (
    ("rejected", "rejected_response", "response_rejected", "dispreferred", "non_preferred_output"),
    ("rejected_messages",),
)
TEXTS = (("text",), ("content", "document", "body"))
TOKEN_IDS = "input_ids"
CAPTIONS = (("caption", "description", "text"),)
CONTEXTS = ("input", "context", "passage")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
TOOLS = ("tools", "functions", "toolconfig", "tool_config")
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
_FLAGS = re.compile(r"(^|_)(weights?|loss|mask|train|correct|desirable|accepted)$")
_KNOWN = {name for groups in (CONVERSATIONS, PROMPTS, RESPONSES, CHOSEN, TEXTS) for group in groups for name in group}
_HEADERS = {*_KNOWN, TOKEN_IDS}

Groups = tuple[tuple[str, ...], ...]


def header_score(settings: SourceConfig, cells: list[str]) -> int:
    """How surely a table's row is its header: 3 with the names in the settings, else 2 or 1 with so many known ones."""
    names = {plain_name(cell) for cell in cells if len(cell) < 200}
    wanted = {plain_name(name) for spec in (settings.prompt, settings.response) if spec for name in names_in(spec)}
    if names & {plain_name(spec.rstrip("?")) for spec in settings.columns.values()}:
        return 3
    if wanted:
        return 3 if all(name in names or re.split(r"[.\[]", name)[0] in names for name in wanted) else 0
    known = names & _HEADERS
    return 2 if len(known) > 1 else int(any(len(name) > 1 for name in known))


def detect_layout(
    settings: SourceConfig,
    columns: dict[str, Column],
    file: str,
    kind: ExampleKind,
    images: str | None = None,
    *,
    takes_margin: bool = False,
) -> tuple[Layout, list[Finding]]:
    """Returns the layout of a file with these columns, and what the user should know. `images` is one of them."""
    detector = _Detector(settings, columns, file, kind, images)
    margin = detector.take(("margin",)) if takes_margin else None
    layout = replace(detector.layout(), margin=margin, reads_image_tags=settings.images != "none")
    return layout, detector.findings + ([] if kind == "prompts" else detector.about_unused(layout))


class _Detector:
    def __init__(
        self, settings: SourceConfig, columns: dict[str, Column], file: str, kind: ExampleKind, images: str | None
    ) -> None:
        self.settings = settings
        self.file = file
        self.kind = kind
        self.profiles = columns
        self.images = images
        self.findings: list[Finding] = []
        requests = tuple(f"{name}." for name, column in columns.items() if column.kinds["request"])
        self.columns = [name for name in columns if not name.startswith(requests)]
        self.free: dict[str, str] = {}
        for name in self.columns:
            if name != images:
                self.free.setdefault(plain_name(name), name)
        if request := self._request():
            del self.free[plain_name(request)]
            for name in columns:
                if name.startswith(f"{request}."):
                    self.free.setdefault(plain_name(name.removeprefix(f"{request}.")), name)
            self.settings = replace(settings, prompt=None)

    def _request(self) -> str | None:
        """The column whose own keys hold the prompt, as OpenAI's `input` has `messages` and `tools`."""
        requests = [key for key, name in self.free.items() if self.profiles[name].mostly("request")]
        if spec := self.settings.prompt:
            key, _, inner = plain_name(spec).partition(".")
            return self.free[key] if key in requests and inner in ("", *CONVERSATIONS[0], "contents") else None
        answers = {plain_name(each) for each in (self.settings.response, self.settings.rejected) if each}
        answers |= {name for group in (*RESPONSES, *CHOSEN, *REJECTED) for name in group}
        prompts = self.free.keys() & {*CONVERSATIONS[0], *PROMPTS[0], *PROMPTS[1], *PROMPTS[2]}
        return next((self.free[key] for key in requests if key not in answers and prompts <= {key}), None)

    def layout(self) -> Layout:
        if self._holds_token_ids():
            return self._token_ids()
        prompt, response, rejected, system = self._given()
        named_verdict = self._named_column("verdict")
        winner = self._winner(response, rejected)
        if winner:
            response, rejected = map(Field.column, winner.answers)
        elif not response:
            rejected = rejected or self._pick(REJECTED, "rejected")
            response = self._pick(CHOSEN, "response") if rejected else None
        elif self.kind in ("pairs", "verdicts"):
            rejected = rejected or self._pick(REJECTED, "rejected")
        system_column = self.take(SYSTEMS)
        tools = self.take(TOOLS)
        conversation = None if prompt else self._conversation()
        context = history = None
        if not prompt and not conversation:
            prompt = self._pick(PROMPTS, "prompt")
            if prompt and plain_name(prompt.names[0]) in PROMPTS[0]:
                context = self.take(CONTEXTS)
        verdict = self._verdict(named_verdict, conversation, response)
        if not response:
            # Beside a conversation, a "label" or "category" describes it and is not its answer.
            response = self._spans() or self._pick(RESPONSES[:1] if conversation else RESPONSES, "response")
        if self.images and prompt and not response:
            response = self._pick(CAPTIONS, "response")
        if prompt:
            history = self.take(("history",))
        if not (prompt or conversation or response or rejected):
            conversation = self._unnamed_conversation()

        if self.kind == "pairs" and not ((response or conversation) and rejected):
            raise refuse(
                "data_columns",
                f"this recipe needs a better and a worse answer in a row, and {self.file} has {listed(self.columns)}",
                "name their columns with data.response=COLUMN data.rejected=COLUMN, and one that says which is "
                f"better with data.preferred=COLUMN; or use recipe={'kto' if verdict else 'sft_lora'}",
            )
        if self.kind == "verdicts" and not (verdict or rejected):
            for key, column in self.profiles.items():
                if plain_name(key) in (*VERDICT_COLUMNS, *KTO_VERDICT_COLUMNS) and not self.settings.verdict:
                    raise self._no_verdicts(column)
            raise refuse(
                "data_columns",
                f"KTO needs a verdict on each answer, and {self.file} has {listed(self.columns)}",
                'name a column of true and false with data.verdict=COLUMN, or give pairs of "chosen" and "rejected"',
            )
        if not conversation and not rejected and not (prompt and (response or self.kind == "prompts")):
            return self._raw_text(prompt, response)
        if rejected and not (response or conversation):
            raise self._unclear("the better answer", prompt, None)
        if rejected and self.kind == "responses":
            message = f"{self.file} has preference pairs; only the chosen answers are learned"
            self.findings.append(note("data_pairs", message, "to learn from both answers, use recipe=dpo"))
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
            winner=winner,
            images=self.images,
            unused=tuple(self.free.values()),
        )

    def _holds_token_ids(self) -> bool:
        """Beside text, ids are taken only if asked for: they may be another tokenizer's."""
        if self.kind != "responses" or TOKEN_IDS not in self.free or self.settings.prompt:
            return False
        if self.settings.response:
            return plain_name(self.settings.response) == TOKEN_IDS
        has_turns = any(self.profiles[name].mostly("turns", "request") for name in self.free.values())
        return not (self.free.keys() & _KNOWN or has_turns or self.images)

    def _token_ids(self) -> Layout:
        if self.settings.system:
            message = f"{self.file} holds token ids, to which no system message can be added"
            raise refuse("data_columns", message, "leave data.system out")
        return Layout(
            response=Field.column(self.free.pop(TOKEN_IDS)),
            premade="tokens",
            is_text=True,
            labels=self.take(("labels",)),
            attention_mask=self.take((ATTENTION_MASK,)),
            loss_masks=tuple(self.free.pop(name) for name in LOSS_MASKS if name in self.free),
            unused=tuple(self.free.values()),
        )

    def about_unused(self, layout: Layout) -> list[Finding]:
        """Names the columns that the model does not see, and warns of those that may change what should be learned."""
        if not layout.unused:
            return []
        fix = "to use a column, name it in data.prompt or data.response"
        findings = [note("data_unused_columns", f"{self.file}: the model does not see {listed(layout.unused)}", fix)]
        for key, name in () if layout.is_text else self.free.items():
            column = self.profiles[name]
            if key in _MEDIA and column.samples and self.settings.images != "none":
                message = f'{self.file} has "{name}", which is not trained on'
                fix = f"if it holds images, add data.images={shlex.quote(name)}" if "image" in key else ""
                findings.append(warning("data_media", message, fix or "leave out the rows that depend on it"))
            elif self._may_mark_bad_answers(key, column):
                if layout.rejected or (key == "label" and self._is_class(layout.response)):
                    continue
                bad = next(value for value in column.values if verdict_of(value) is False)
                message = f'{self.file}: rows whose "{name}" is {bad} are learned like the others'
                fix = f"if it marks bad answers, data.verdict={shlex.quote(name)} leaves them out"
                findings.append(warning("data_verdict", message, fix))
        return findings

    def _may_mark_bad_answers(self, key: str, column: Column) -> bool:
        is_so_named = key in (*VERDICT_COLUMNS, *KTO_VERDICT_COLUMNS) or _FLAGS.search(key)
        if not is_so_named or self.settings.verdict or not holds_verdicts(column):
            return False
        return any(verdict_of(value) is False for value in column.values)

    def _named_column(self, key: str) -> Column | None:
        """Takes the column that a setting names."""
        spec = getattr(self.settings, key)
        if not spec or spec == "none":
            return None
        name = Field.parse(key, spec, self.columns, self.file).names[0]
        if name not in self.profiles:
            raise refuse(
                "data_columns", f"data.{key}={spec} is not a whole column", f"name one of {listed(self.columns)}"
            )
        self.free.pop(plain_name(name), None)
        return self.profiles[name]

    def _winner(self, response: Field | None, rejected: Field | None) -> Winner | None:
        """Takes two answers of which either may be the better one, and the column that says which."""
        named = self._named_column("preferred")
        if self.settings.preferred == "none" or self.kind == "prompts":
            return None
        given = [field.names[0] for field in (response, rejected) if field and field.is_column]
        if named and len(given) == 2:
            return named_winner(named, (given[0], given[1]), self.file)
        if response and not rejected and self.kind == "responses" and not named:
            return None  # The user has said which answer to learn.

        texts = [name for name in self.free.values() if self._may_be_answer(self.profiles[name])]
        twins = [pair for pair in twin_columns([*given, *texts]) if set(given) <= set(pair)]
        twins = [pair for pair in twins if _resembles(pair[0][:-1], (*RESPONSES[:3], *CONVERSATIONS))] or twins
        if len(twins) != 1 or (not given and self.free.keys() & set(REJECTED[0])):
            if named:
                message = f"data.preferred chooses between two answers, and {self.file} has {listed(self.columns)}"
                raise refuse("data_columns", message, "name them with data.response=COLUMN data.rejected=COLUMN")
            return None
        winner = named_winner(named, twins[0], self.file) if named else self._unnamed_winner(twins[0], len(given) == 2)
        for name in (winner.column, *winner.answers) if winner else ():
            self.free.pop(plain_name(name), None)
        return winner

    def _unnamed_winner(self, answers: tuple[str, str], are_named: bool) -> Winner | None:
        """The one column that names the better of these answers. A judgement that cannot be read is not passed over."""
        judges = [self.profiles[name] for key, name in self.free.items() if WINNER_COLUMNS.search(key)]
        clear = [column for column in judges if Winner(column.name, answers).reads(column)]
        if len(clear) == 1 and (are_named or _resembles(answers[0][:-1], (*RESPONSES[:3], *CONVERSATIONS))):
            return Winner(clear[0].name, answers)
        judges += [self.profiles[name] for name in self.free.values() if is_judgement(self.profiles[name])]
        if not (are_named and judges):
            return None
        message = (
            f'{self.file}: "{judges[0].name}" may say which of {listed(answers)} is better, '
            f"and has {shown_values(judges[0])}"
        )
        fix = (
            f"name a column that holds {listed([*answers, 'tie'])} with data.preferred=COLUMN; "
            "or data.preferred=none, if data.response is the better one in every row"
        )
        raise refuse("data_columns", message, fix)

    @staticmethod
    def _may_be_answer(column: Column) -> bool:
        return is_content(column) and not is_judgement(column)

    def _given(self) -> list[Field | None]:
        fields: list[Field | None] = []
        findings = []
        for key in ("prompt", "response", "rejected", "system"):
            spec = getattr(self.settings, key)
            # Where the images tell the rows apart, all may have one question.
            may_be_text = key == "system" or (key == "prompt" and bool(self.images) and " " in (spec or ""))
            try:
                fields.append(spec and Field.parse(key, spec, self.columns, self.file, may_be_text=may_be_text))
            except Refusal as refusal:
                findings += refusal.findings
        if findings:
            raise Refusal(*findings)
        for name in (name for field in fields if field for name in field.names):
            self.free.pop(plain_name(name.partition(".")[0].partition("[")[0]), None)
            self.free.pop(plain_name(name), None)
        return [field or None for field in fields]

    def take(self, names: tuple[str, ...]) -> str | None:
        return next((self.free.pop(name) for name in names if name in self.free), None)

    def _pick(self, groups: Groups, key: str) -> Field | None:
        for group in groups:
            found = [self.free[name] for name in group if name in self.free]
            if self.kind == "prompts" and key == "response" and "answer" in map(plain_name, found):
                found = [self.free["answer"]]  # Beside a worked "solution", it is what rewards compare with.
            if len(found) > 1:
                safe = [*suggestions(self.profiles[name] for name in found), "COLUMN"]
                raise refuse(
                    "data_columns",
                    f"{self.file} has more than one column that could be the {key}: {listed(found)}; "
                    f"its columns are {listed(self.columns)}",
                    f"choose one, as in data.{key}={shlex.quote(safe[0])}, or join them in a template with "
                    "{column} fields",
                )
            if found:
                return Field.column(self.free.pop(plain_name(found[0])))
        return None

    def _conversation(self) -> Field | None:
        for name in (name for group in CONVERSATIONS for name in group if name in self.free):
            kinds = self.profiles[self.free[name]].kinds
            found = kinds["turns"] + (0 if name == "contents" else kinds["objects"])
            # One cell in a column of written dialogues may happen to look like a list.
            if found > (0 if name in CONVERSATIONS[0] else kinds["text"]):
                return Field.column(self.free.pop(name))
        return None

    def _unnamed_conversation(self) -> Field | None:
        """The only column of turns, whatever it is called, unless its name speaks against learning it."""
        found = [key for key, name in self.free.items() if self.profiles[name].mostly("turns")]
        if len(found) == 1 and suggestions([self.profiles[self.free[found[0]]]]):
            return Field.column(self.free.pop(found[0]))
        return None

    def _spans(self) -> Field | None:
        """The first answer in SQuAD's column of answers and their places."""
        for key in ("answers", "answer"):
            if key in self.free and (column := self.profiles[self.free[key]]).mostly("span", "spans"):
                del self.free[key]
                path = text_path(column)
                message = f'{self.file}: of "{column.name}", the first answer\'s text is learned'
                self.findings.append(note("data_columns", message, f"that is data.response={shlex.quote(path)}"))
                return Field.column(path)
        return None

    def _verdict(self, named: Column | None, conversation: Field | None, response: Field | None) -> str | None:
        """Takes the column of unpaired preference data that says whether the answer is a good one."""
        if named and not holds_verdicts(named):
            raise self._no_verdicts(named)
        if self.settings.verdict:
            return named.name if named else None
        answers = {plain_name(name) for name in response.names} if response else self.free.keys()
        names = (*VERDICT_COLUMNS, *KTO_VERDICT_COLUMNS) if self.kind == "verdicts" else VERDICT_COLUMNS
        for key in filter(self.free.__contains__, names):
            column = self.profiles[self.free[key]]
            if key == "kto_tag" or self.kind == "verdicts":
                is_verdict = holds_verdicts(column)
            elif "completion" in answers:  # This is trl's format for KTO. Elsewhere, 0 and 1 are as often classes.
                is_verdict = holds_verdicts(column) and not {"positive", "negative"} & set(
                    map(plain_name, column.values)
                )
            else:
                is_verdict = column.mostly("truth") and bool(conversation or answers & set(RESPONSES[0]))
            if is_verdict:
                return self.free.pop(key)
        return None

    def _no_verdicts(self, column: Column) -> Refusal:
        message = f'"{column.name}" in {self.file} does not mark answers as good or bad: it has {shown_values(column)}'
        fix = "write true and false, 1 and 0, or good and bad; or name another column with data.verdict=COLUMN"
        return refuse("data_columns", message, fix)

    @staticmethod
    def _is_class(response: Field | None) -> bool:
        return bool(response and plain_name(response.names[0]) in (*RESPONSES[-2], *RESPONSES[-1]))

    def _raw_text(self, prompt: Field | None, response: Field | None) -> Layout:
        text = None
        if self.images and not self.settings.prompt:
            message = f"{self.file} has images, but no question and answer; its columns are {listed(self.columns)}"
            fix = "give a column or one question for all, as in data.prompt='Describe it.' data.response=COLUMN"
            raise refuse("data_columns", message, fix)
        if self.kind == "responses" and not self.settings.prompt:
            if self.settings.response:
                text = response
            elif not response:
                named = prompt and any(plain_name(prompt.names[0]) in group for group in TEXTS)
                text = prompt if named else None if prompt else self._pick(TEXTS, "response")
        if text is None:
            raise self._unclear("the answer" if prompt else "the prompt", prompt, response)
        if text.is_column and (column := self.profiles.get(text.names[0])) and column.mostly("turns", "request"):
            return Layout(prompt=text, is_conversation=True, unused=tuple(self.free.values()))
        others = [self.profiles[name] for key, name in self.free.items() if not METADATA.search(key)]
        if not self.settings.response and 0 < len(others) < 3:
            own = shlex.quote(text.names[0])
            other = shlex.quote([*suggestions(others), "COLUMN"][0])
            raise refuse(
                "data_columns",
                f"cannot tell whether {self.file} is raw text or has answers; its columns are {listed(self.columns)}",
                f"to learn answers, add data.prompt={own} data.response={other}; for raw text, data.response={own}",
            )
        return Layout(response=text, is_text=True, unused=tuple(self.free.values()))

    def _unclear(self, missing: str, prompt: Field | None, response: Field | None) -> Refusal:
        safe = suggestions(self.profiles[name] for name in self.free.values())
        keys = [key for key, field in (("prompt", prompt), ("response", response)) if field is None]
        guesses = {}
        for key in keys:  # Names that are like the known ones go first, and never to the other side.
            groups = RESPONSES if key == "response" else PROMPTS
            guesses[key] = next((name for name in safe if _resembles(name, groups)), "")
        spare = (name for name in safe if not _resembles(name, (*PROMPTS, *RESPONSES)))
        named = [f"data.{key}={shlex.quote(guesses[key] or next(spare, 'COLUMN'))}" for key in keys]
        fix = f"name it, as in {' '.join(named)}"
        if not set(map(plain_name, self.columns)) & _KNOWN:
            fix += "; a table needs a header row with the columns' names"
        message = f"cannot tell which column of {self.file} is {missing}; its columns are {listed(self.columns)}"
        if taken := [name for name in self.columns if name in names_in(self.settings.system or "")]:
            message += f", of which data.system already uses {listed(taken)}"
        return refuse("data_columns", message, fix)


def _resembles(name: str, groups: Groups) -> bool:
    """Whether the last word of a column's name is in these groups, as in "summary2", "answers" or "gold_answer"."""
    stem = plain_name(re.split(r"[.\[]", name)[0]).rstrip("0123456789_")
    word = stem.rpartition("_")[2]
    return any(each in group for group in groups for each in (stem, word, word.removesuffix("s")) if len(each) > 1)
