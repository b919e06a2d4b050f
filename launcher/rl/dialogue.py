"""An episode's messages as tokens, and its tokens as messages. What the model has sampled is never encoded again."""

from functools import cached_property
from typing import Any

from ftlaunch.data.chat.messages import Conversation
from ftlaunch.data.chat.turns import Piece
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.rows import BadRow
from ftlaunch.findings import refuse
from ftlaunch.generation.responses import Call, read_calls, response_template, text_beside_calls
from ftlaunch.rl.episodes import Message

Tools = list[dict[str, Any]]
CALL_MARK = "Qzxqcallq"
TEMPLATE_FIX = "give a chat template that has tool calls with tokenizer.chat_template"


class Dialogue:
    """Writes and reads the turns of one run's episodes.

    Attributes:
        steps: The steps of `chat/adaptations.py` that it has needed, which the result's chat template must have too.
    """

    def __init__(self, encoder: Encoder, end_ids: list[int]) -> None:
        self._encoder = encoder
        self._end_ids = end_ids
        self.steps: set[str] = set()

    def prompt_ids(self, messages: list[Message], tools: Tools) -> list[int]:
        draft = self._encoder.draft(Conversation(messages, tools=tools or None), checked=False)
        self.steps |= draft.steps
        (encoded,) = self._encoder.encode([draft])
        if isinstance(encoded, BadRow):
            raise encoded
        return encoded.prompt_ids

    def read_turn(self, text: str, tools: Tools) -> tuple[Message, list[Call]]:
        """Returns a turn as a message, and its calls. One with a malformed call is plain text."""
        calls = read_calls(self._response_template, text, tools) if tools else None
        if not calls:
            return {"role": "assistant", "content": text}, []
        return _calling(calls, text_beside_calls(self._response_template, text, tools)), calls

    def result_ids(self, results: list[Message], tools: Tools) -> list[int]:
        """Returns what the chat template writes between a turn of calls and the model's next.

        A special token that a result spells out stays text.
        """
        template = self._encoder.template
        if not template:
            raise refuse("chat_template", "tools need a chat template, and this model has none", TEMPLATE_FIX)
        calls = [Call(each["name"], {"key": CALL_MARK * (each is results[-1])}) for each in results]
        messages = [{"role": "user", "content": "Look it up."}, _calling(calls, ""), *results]
        draft = self._encoder.draft(Conversation(messages, tools=tools), checked=False)
        self.steps |= draft.steps
        after = draft.sequences[0][0].text.partition(CALL_MARK)[2]
        if not (end := template.stop.search(after)):
            raise refuse("chat_template", "the chat template does not end a turn of tool calls", TEMPLATE_FIX)
        # With the end token before it, the text is tokenized as it would be in the whole conversation.
        return self._encoder.tokens.encode([[Piece(after[end.start() :], False)]])[0][0][1:]

    @cached_property
    def _response_template(self) -> dict[str, Any]:
        template, reads_calls = response_template(self._encoder, self._end_ids)
        if not reads_calls:
            message = "this model's form of tool calls is not known, so none of its calls could be read"
            raise refuse("tool_calls", message, "give its tokenizer a response_template")
        return template


def _calling(calls: list[Call], text: str) -> Message:
    listed = [{"type": "function", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": text, "tool_calls": listed}
