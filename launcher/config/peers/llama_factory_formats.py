"""The prompt formats that LLaMA-Factory's `template` names."""

from dataclasses import replace

from ftlaunch.config.peers import templates
from ftlaunch.config.peers.templates import CHATML, GEMMA, LLAMA3, MISTRAL, PHI, Format, with_headers

_HELPFUL = replace(CHATML, default_system="You are a helpful assistant.")
_THINKING = replace(CHATML, empty_thought="answer")
_DEEPSEEK = Format(user="<\uff5cUser\uff5c>{text}", cue="<\uff5cAssistant\uff5c>", start="{bos}")
_FORMATS = {
    "chatml qwen3_nothink qwen3_vl_nothink qwen3_5_nothink smollm yi": CHATML,
    "qwen3 qwen3_vl qwen3_5": _THINKING,
    "qwen": replace(CHATML, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen2_vl minicpm_v": _HELPFUL,
    "smollm2": replace(CHATML, default_system="You are a helpful AI assistant named SmolLM, trained by Hugging Face."),
    "llama2": templates.LLAMA2,
    "llama3 mllama": LLAMA3,
    "llama4": replace(with_headers("<|header_start|>", "<|header_end|>\n\n", "<|eot|>"), start="{bos}"),
    "gemma gemma3": GEMMA,
    "mistral": MISTRAL,
    "ministral": replace(MISTRAL, user="[INST]{text}[/INST]", answer="{text}{eos}"),
    "mistral_small": Format(user="[INST]{text}[/INST]", system="[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]", start="{bos}"),
    "phi": PHI,
    "phi4": with_headers("<|im_start|>", "<|im_sep|>", "<|im_end|>"),
    "phi4_mini": with_headers("<|", "|>", "<|end|>"),
    "granite3": with_headers("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>\n"),
    "zephyr": replace(with_headers("<|", "|>\n", "{eos}"), default_system="You are Zephyr, a helpful assistant."),
    "deepseek": Format(user="User: {text}\n\n", cue="Assistant:", system="{text}\n\n", start="{bos}"),
    "deepseek3": _DEEPSEEK,
    "deepseekr1": replace(_DEEPSEEK, empty_thought="answer"),
    "vicuna llava": templates.VICUNA,
    "alpaca": replace(
        templates.ALPACA, answer="{text}{eos}\n\n", default_system=templates.ALPACA_TASK.format("") + "\n\n"
    ),
    "default": Format(
        user="Human: {text}{eos}\n", cue="Assistant:", answer="{text}{eos}\n", system="System: {text}{eos}\n"
    ),
}
FORMATS = {name: replace(each, has_breaks=True) for names, each in _FORMATS.items() for name in names.split()}
