"""Jinja that goes before a chat template, and rewrites what the template would drop or refuse into what it shows.

Training renders through it and the result is saved with it, so other programs prompt the model as training did. It
keeps to Jinja that llama.cpp has too, and each step leaves a conversation that does not need it as it is.
"""

import json
from collections.abc import Collection
from typing import Any

_APPEND = "{%- set adapted.turns = adapted.turns + [ITEM] %}"


def _each_turn(body: str) -> str:
    return (
        "{%- set adapted = namespace(turns=[], moved=false, text='', calls=[]) %}\n{%- for turn in messages %}\n"
        f"{body}\n{{%- endfor %}}\n{{%- set messages = adapted.turns %}}\n"
    )


def _rewritten(condition: str, preparation: str, message: str) -> str:
    new = _APPEND.replace("ITEM", message)
    old = _APPEND.replace("ITEM", "turn")
    return _each_turn(f"{{%- if {condition} %}}{preparation}{new}\n{{%- else %}}{old}{{%- endif %}}")


def _moved(condition: str, role: str, text: str) -> str:
    """Gives turns another role. They join a neighbour that has it, since many templates demand that roles alternate."""
    joined = "{'role': new_role, 'content': adapted.turns[-1].content + '\\n\\n' + new_text}"
    return _each_turn(
        f"{{%- set moves = {condition} %}}\n"
        f"{{%- set new_role = {role} if moves else turn.role %}}\n"
        f"{{%- set new_text = {text} if moves else turn.content %}}\n"
        "{%- if (moves or adapted.moved) and adapted.turns and adapted.turns[-1].role == new_role %}\n"
        f"{{%- set adapted.turns = adapted.turns[:-1] + [{joined}] %}}\n"
        "{%- elif moves %}" + _APPEND.replace("ITEM", "{'role': new_role, 'content': new_text}") + "\n"
        "{%- else %}" + _APPEND.replace("ITEM", "turn") + "{%- endif %}\n{%- set adapted.moved = moves %}"
    )


def _answer(content: str, **optional: str) -> str:
    """An assistant's message, with one more key where the turn has that."""
    ((key, value),) = optional.items()
    bare = f"'role': 'assistant', 'content': {content}"
    return f"{{{bare}, '{key}': {value}}} if {value} else {{{bare}}}"


_THOUGHT = "'<think>\\n' + turn.reasoning_content + '\\n</think>\\n\\n' + (turn.content or '')"
_CALLS = r"""{%- set adapted.text = turn.content or '' %}
{%- for call in turn.tool_calls %}{%- set called = call.function or call %}
{%- set adapted.text = adapted.text + ('\n' if adapted.text else '') + '<tool_call>\n{"name": ' + called.name | tojson
    + ', "arguments": ' + (called.arguments if called.arguments is string else called.arguments | tojson)
    + '}\n</tool_call>' %}
{%- endfor %}
"""
_TOOLS = r"""{%- if tools %}
{%- set adapted = namespace(text='You can call these tools:', turns=messages) %}
{%- for tool in tools %}
{%- set described = tool if tool.function else {'type': 'function', 'function': tool} %}
{%- set adapted.text = adapted.text + '\n' + described | tojson %}
{%- endfor %}
{%- if messages[0].role == 'system' %}
{%- set adapted.text = messages[0].content + '\n\n' + adapted.text %}{%- set adapted.turns = messages[1:] %}
{%- endif %}
{%- set messages = [{'role': 'system', 'content': adapted.text}] + adapted.turns %}{%- set tools = none %}
{%- endif %}
"""
_SYSTEM_IN_LAST_QUESTION = r"""{%- if messages[0].role == 'system' and messages[-1].role == 'tool' %}
{%- set adapted = namespace(at=0) %}
{%- for turn in messages %}{%- if turn.role == 'user' %}{%- set adapted.at = loop.index0 %}{%- endif %}{%- endfor %}
{%- if adapted.at %}
{%- set question = {'role': 'user', 'content': messages[0].content + '\n\n' + messages[adapted.at].content} %}
{%- set messages = messages[1:adapted.at] + [question] + messages[adapted.at + 1:] %}
{%- endif %}
{%- endif %}
"""
_JSON_ARGUMENTS = """{%- set adapted.calls = [] %}
{%- for call in turn.tool_calls %}{%- set given = call.function.arguments %}
{%- set adapted.calls = adapted.calls + [{'id': call.id, 'type': 'function',
    'function': {'name': call.function.name, 'arguments': given if given is string else given | tojson} }] %}
{%- endfor %}
"""
_WITH_JSON_ARGUMENTS = (
    "{'role': 'assistant', 'content': turn.content or '', 'tool_calls': adapted.calls, "
    "'reasoning_content': turn.reasoning_content}"
)

# In the order in which they run.
STEPS = {
    "reasoning": _rewritten("turn.reasoning_content", "", _answer(_THOUGHT, tool_calls="turn.tool_calls")),
    "tool calls": _rewritten(
        "turn.tool_calls", _CALLS, _answer("adapted.text", reasoning_content="turn.reasoning_content")
    )
    + _moved("turn.role == 'tool'", "'user'", "'<tool_response>\\n' + (turn.content or '') + '\\n</tool_response>'"),
    "tools": _TOOLS,
    "later system messages": _moved(
        "turn.role == 'system' and not loop.first",
        "('system' if adapted.turns[-1].role == 'system' else 'user')",
        "turn.content",
    ),
    "system messages": _moved("turn.role == 'system'", "'user'", "turn.content"),
    "system message before results": _SYSTEM_IN_LAST_QUESTION,
    "JSON arguments": _rewritten("turn.tool_calls", _JSON_ARGUMENTS, _WITH_JSON_ARGUMENTS),
    "parts": _rewritten(
        "turn.content is string", "", "{'role': turn.role, 'content': [{'type': 'text', 'text': turn.content}]}"
    ),
}
WRITTEN_AS_TEXT = {"tool calls", "tools", "later system messages", "system messages"}
"""The steps that make up a format of our own, of which the user is told."""


def adapted(source: str, steps: Collection[str], arguments: dict[str, Any] | None = None) -> str:
    """`source` behind these steps, and with `arguments` as its defaults."""
    defaults = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
        for name, value in (arguments or {}).items()
        if name.isidentifier()
    ]
    return "".join([*defaults, *(text for name, text in STEPS.items() if name in steps), source])


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
