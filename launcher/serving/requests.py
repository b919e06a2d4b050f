"""The requests of OpenAI's API, field by field. A field or a value that is not listed here is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ftlaunch.generation.generator import Sampling

GREEDY_BELOW = 1e-5
"""Dividing logits by a smaller temperature could overflow, and would choose the likeliest token anyway."""

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TokenCount = Annotated[int, Field(ge=1)]
ChoiceCount = Annotated[int, Field(ge=1, le=128)]


class BadRequest(Exception):
    """Is answered with status 400. `field` names the part of the request that is at fault."""

    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _Schema(_Strict):
    name: str = ""
    description: str = ""
    strict: bool | None = None
    """Either way, the answer is held to the schema."""
    schema_: dict[str, Any] = Field({}, alias="schema")


class _ChatFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _ResponseFormat(_Schema):
    type: Literal["text", "json_object", "json_schema"]


class _TextOptions(_Strict):
    format: _ResponseFormat | None = None


def _schema_of(kind: str, given: _Schema | None, field: str) -> dict[str, Any] | None:
    if kind == "json_schema" and not (given and "schema_" in given.model_fields_set):
        raise BadRequest(field, "json_schema needs a schema")
    if kind == "json_schema" and given:
        return given.schema_
    return {"type": "object"} if kind == "json_object" else None


class Request(_Strict):
    """The fields that all three endpoints share."""

    model: str = ""
    user: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    top_p: Share = 1
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1)]] = []
    # These three are not OpenAI's. vLLM and llama.cpp take them under the same names.
    top_k: Annotated[int, Field(ge=0)] = 0
    min_p: Share = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def read(cls, body: Any) -> Self:
        """Checks a request's JSON. A field that is null counts as left out."""
        if not isinstance(body, dict):
            raise BadRequest(None, "the request must be a JSON object")
        try:
            return cls.model_validate({name: value for name, value in body.items() if value is not None})
        except ValidationError as problem:
            first = problem.errors()[0]
            reasons = {
                "extra_forbidden": "this server does not support it; leave it out",
                "literal_error": f"this server supports only {first.get('ctx', {}).get('expected')}",
            }
            field = ".".join(map(str, first["loc"]))
            raise BadRequest(field, reasons.get(first["type"], first["msg"])) from None

    def sampling(self, max_new_tokens: int) -> Sampling:
        return Sampling(
            max_new_tokens=max_new_tokens,
            temperature=self.temperature if self.temperature >= GREEDY_BELOW else 0,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p or None,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            top_log_probs=self.alternatives or 0,
        )

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens are wanted beside each token's log-probability; None if not even that."""
        return None


class CompletionRequest(Request):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: TokenCount = 16
    n: ChoiceCount = 1
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    logprobs: Annotated[int, Field(ge=0, le=5)] | None = None

    @property
    def alternatives(self) -> int | None:
        if self.echo and self.logprobs is not None:
            raise BadRequest("logprobs", "this server does not score the prompt; leave out echo or logprobs")
        return self.logprobs


class ConversationRequest(Request):
    """The fields that chat completions and responses share."""

    format_field: ClassVar[str]
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    # These only label a request, and ask nothing of the answer.
    metadata: dict[str, str] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""

    @field_validator("tools")
    @classmethod
    def _only_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            function = tool.get("function", tool)
            if tool.get("type", "function") != "function" or not isinstance(function, dict) or "name" not in function:
                raise ValueError("each tool must be a function with a name")
        return tools

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_functions(self) -> list[dict[str, Any]]:
        """The functions that `tool_choice` leaves to choose from."""
        functions = [tool.get("function", tool) for tool in self.offered_tools]
        if isinstance(self.tool_choice, dict):
            named = self.tool_choice.get("function", self.tool_choice)
            name = named.get("name") if isinstance(named, dict) and self.tool_choice.get("type") == "function" else None
            functions = [function for function in functions if function["name"] == name]
        if self.must_call and not functions:
            raise BadRequest("tool_choice", "it must be `auto`, `none`, `required` or one of the functions in `tools`")
        return functions

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The JSON Schema that an answer must fit, if any."""
        raise NotImplementedError


class ChatRequest(ConversationRequest):
    messages: list[dict[str, Any]]
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: ChoiceCount = 1
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    modalities: list[Literal["text"]] = ["text"]
    response_format: _ChatFormat | None = None
    format_field = "response_format"

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("top_logprobs", "it needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        given = self.response_format
        return _schema_of(given.type, given.json_schema, self.format_field) if given else None


class ResponseRequest(ConversationRequest):
    input: str | list[dict[str, Any]]
    instructions: str = ""
    max_output_tokens: TokenCount | None = None
    text: _TextOptions = _TextOptions()
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    include: Annotated[list[str], Field(max_length=0)] = []
    top_logprobs: Literal[0] = 0
    format_field = "text.format"

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        given = self.text.format
        return _schema_of(given.type, given, self.format_field) if given else None

    @property
    def messages(self) -> list[dict[str, Any]]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*system, {"role": "user", "content": self.input}]
        return [*system, *self.input]
