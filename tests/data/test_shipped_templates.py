"""Generated conversations on every chat template that trl ships. Each text has a mark, so that it can be traced."""

import random
import re
from itertools import count

import pytest

from ftlaunch.data.chat.adaptations import adapted
from ftlaunch.data.chat.messages import read_messages
from ftlaunch.data.rows import BadRow
from tests.data.helpers import assistant, result, spans, system, user
from tests.data.templating import SHIPPED, encode, encoder_for, with_template

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Sky.", "parameters": PARAMETERS}}]
ARGUMENTS = {"enable_thinking": True, "thinking": True}
TRIMMINGS = [
    "{}",
    "{}",
    " {} ",
    "{}\n",
    'He said "{}".',
    "é語 {}",
    "a\n\nb {}",
    "{{{{ x }}}} {}",
    "<b>{}</b>",
    "1\\2 {}",
]
CONVERSATIONS = 6
# What a template may have no way to write. Every other conversation has to give an example.
EXCUSES = {
    "several calls": "has a tool call that the chat template leaves out|single tool-calls at once",
    "text beside a call": "for which the chat template has no place|both content and thinking",
}


class Generated:
    def __init__(self, dice):
        self.dice, self.numbers = dice, count()
        self.turns, self.given, self.traits, self.tools = [], [], set(), None
        self.messages = [system(self.seen())] if dice.random() < 0.4 else []
        for rest in reversed(range(dice.randint(1, 3))):
            if self.turns and dice.random() < 0.3:
                self.messages.append(system(self.seen()))
            self.messages.append(user(self.seen()))
            for _ in range(dice.choice([0, 0, 1, 2])):
                self.call()
                if not rest and dice.random() < 0.2:
                    return
                self.messages += [result(self.seen()) for _ in self.messages[-1]["tool_calls"]]
            if rest and dice.random() < 0.25:
                self.messages.append(assistant(self.seen(), weight=0))
            else:
                self.answer(has_text=True)

    def text(self, marks):
        marks.append(f"MARK{next(self.numbers)}X")
        return self.dice.choice(TRIMMINGS).format(marks[-1])

    def seen(self):
        return self.text(self.given)

    def answer(self, has_text):
        self.turns.append(marks := [])
        thought = self.text(marks) if self.dice.random() < 0.3 else None
        message = assistant(self.text(marks) if has_text else "")
        if thought and has_text and self.dice.random() < 0.5:
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        elif thought:
            message["reasoning_content"] = thought
        self.messages.append(message)

    def call(self):
        has_text, calls = self.dice.random() < 0.3, self.dice.choice([1, 1, 1, 2])
        self.traits |= {trait for trait, holds in zip(EXCUSES, (calls > 1, has_text), strict=True) if holds}
        self.answer(has_text)
        self.tools = TOOLS
        self.messages[-1]["tool_calls"] = [
            {
                "id": f"call_{next(self.numbers):016}",
                "name": "weather",
                "arguments": {"city": self.text(self.turns[-1])},
            }
            for _ in range(calls)
        ]


def marks(text):
    return sorted(re.findall(r"MARK\d+X", text))


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.jinja")))
@pytest.mark.release(but_first=30)
def test_answers_are_learned_whole_and_nothing_else_is(name):
    tokenizer = with_template((SHIPPED / f"{name}.jinja").read_text(encoding="utf-8"))
    encoder, dice = encoder_for(tokenizer, **ARGUMENTS), random.Random(name)
    template, prompts = encoder.template, []
    for generated in (Generated(dice) for _ in range(CONVERSATIONS)):
        messages = generated.messages
        try:
            example, encoded = encode(encoder, messages, generated.tools)
        except BadRow as bad:
            assert any(re.search(EXCUSES[each], bad.problem + bad.detail) for each in generated.traits), (
                bad.detail,
                messages,
            )
            continue
        learned, given = spans(tokenizer, example, True), "".join(spans(tokenizer, example, False))
        assert [marks(text) for text in learned] == [sorted(each) for each in generated.turns], messages
        assert set(marks(given)) == set(generated.given), messages
        assert not generated.tools or "Sky." in given
        for text in learned:
            ends = [each for each in {template.end, *template.stops} if each in text]
            assert len(ends) == 1 and text.index(ends[0]) == len(text) - len(ends[0]), text
        if "turn_restored" not in encoded.remarks:
            assert tokenizer.decode(example.input_ids) == tokenizer.decode(encoded.prompt_ids) + learned[-1]
        prompts.append((read_messages(messages), generated.tools, tokenizer.decode(encoded.prompt_ids)))
    assert prompts

    # One saved template serves all rows, with no arguments and none of our code.
    steps = {step for messages, tools, _ in prompts for step in template.steps_for(messages, tools)}
    tokenizer.chat_template = adapted(tokenizer.chat_template, steps, ARGUMENTS)
    for messages, tools, trained in prompts:
        history = template.with_call_ids([template.with_reasoning_apart(each) for each in messages[:-1]])
        assert tokenizer.apply_chat_template(history, tools, add_generation_prompt=True, tokenize=False) == trained
