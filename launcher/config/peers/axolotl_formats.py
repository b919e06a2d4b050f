"""The prompt formats that axolotl has names for."""

from dataclasses import dataclass, replace

from ftlaunch.config.peers import templates
from ftlaunch.config.peers.templates import ALPACA_TASK, CHATML, GEMMA, LLAMA3, PHI, Format
from ftlaunch.config.template_marks import START

CHAT_TEMPLATES = {
    "chatml": CHATML,
    "alpaca": replace(templates.ALPACA, start="{bos}", system="{text}\n\n", between="\n\n"),
    "llama3": replace(LLAMA3, trims=True),
    "gemma": replace(GEMMA, trims=True),
    "gemma3": replace(GEMMA, trims=True),
    "phi_3": replace(PHI, start="{bos}"),
    "phi_35": PHI,
    "mistral_v1": replace(templates.MISTRAL, user=" [INST] {text} [/INST]"),
}
"""Its others are copies of models' own."""
SHAREGPT_TEMPLATES = CHAT_TEMPLATES | {
    "vicuna_v1.1": replace(templates.VICUNA, start=START, system="{text} ", answer=" {text}{eos}"),
    "llama-2": replace(templates.LLAMA2, answer=" {text} {eos}"),
    "mistral": replace(templates.MISTRAL, user="[INST] {text} [/INST]", system="{text}\n"),
}
"""By the `conversation` of `type: sharegpt`, which axolotl once had."""
WITHOUT_TOOLS = [each.template() for each in CHAT_TEMPLATES.values()]
"""These templates write neither tools nor reasoning."""
PAIR_TEMPLATES = {
    "chatml": replace(CHATML, start=START, answer="{text}<|im_end|>", between="\n", ends_with_eos=True),
    "llama3": replace(LLAMA3, start=START, ends_with_eos=True),
}
PAIR_PROMPTS = {
    "default": "prompt|input|question|instruction",
    "argilla": "instruction",
    "icr": "input",
    "intel": "question",
    "prompt_pairs": "prompt",
    "ultra": "prompt",
    "argilla_chat": "",
}
"""The prompt's column, by the second part of a type such as `chatml.intel`. Without one, the answers bring it."""


@dataclass(frozen=True)
class Style:
    """How an instruction is written: with an input, without one, and the system message before either."""

    with_input: str
    without_input: str
    system: str


STYLES = {
    "instruct": Style(
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
        "{system}\n\n",
    ),
    "chat": Style("USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:", "SYSTEM: {system}\n"),
    "chatml": Style(
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>system\n{system}<|im_end|>\n",
    ),
    "phi": Style(
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
        "<|system|>\n{system}<|end|>\n",
    ),
}
TASK_WITH_INPUT = ALPACA_TASK.format(", paired with an input that provides further context")
TASK_WITHOUT_INPUT = ALPACA_TASK.format("")
_ALPACA_COLUMNS = {"prompt": "instruction", "input": "input?", "response": "output"}
_ORCA_COLUMNS = {"prompt": "question", "response": "response", "system": "system_prompt"}


@dataclass(frozen=True)
class Instructions:
    """A type of rows with an instruction. Those without a column for the system message get Alpaca's."""

    columns: dict[str, str]
    style: Style


INSTRUCTIONS = {
    "alpaca": Instructions(_ALPACA_COLUMNS, STYLES["instruct"]),
    "alpaca_instruct": Instructions(_ALPACA_COLUMNS, STYLES["instruct"]),
    "alpaca_chat": Instructions(_ALPACA_COLUMNS, STYLES["chat"]),
    "gpteacher": Instructions(_ALPACA_COLUMNS | {"response": "response"}, STYLES["instruct"]),
    "oasst": Instructions({"prompt": "INSTRUCTION", "response": "RESPONSE"}, STYLES["instruct"]),
    "alpaca_w_system": Instructions(_ALPACA_COLUMNS | {"system": "system"}, STYLES["chat"]),
    "alpaca_w_system.load_instruct": Instructions(_ALPACA_COLUMNS | {"system": "system"}, STYLES["instruct"]),
    "alpaca_w_system.load_open_orca": Instructions(
        _ORCA_COLUMNS, Style("", "### Human:\n{instruction}\n### Assistant:\n", "### System:\n{system}\n")
    ),
    "alpaca_w_system.load_open_orca_chatml": Instructions(_ORCA_COLUMNS, STYLES["chatml"]),
}


def around_system(style: Style, default: str = "") -> Format:
    """Returns the format that writes only the system message, for prompts that are formatted already."""
    return replace(templates.PLAIN_TEXT, system=style.system.replace("{system}", "{text}"), default_system=default)
