"""Chat templates for models that have none: our plain one, and the formats that `tokenizer.chat_template` can name."""

from ftlaunch.config.template_marks import START

# The answer's leading space belongs to its first token, so the generation prompt ends before it.
PLAIN = (
    "{% for message in messages %}"
    "{% if message['role'] == 'assistant' %}{{ 'Assistant: ' + message['content'] + eos_token }}"
    "{% if not loop.last %}{{ '\\n\\n' }}{% endif %}"
    "{% else %}{{ message['role'] | capitalize + ': ' + message['content'] + '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
ALPACA = (
    "{% if messages[0]['role'] != 'system' %}{{ 'Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request.\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{% if message['role'] == 'system' %}{{ message['content'] + '\\n\\n' }}"
    "{% elif message['role'] == 'assistant' %}{{ '### Response:\\n' + message['content'] + eos_token }}"
    "{% if not loop.last %}{{ '\\n\\n' }}{% endif %}"
    "{% else %}{{ '### Instruction:\\n' + message['content'] + '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Response:\\n' }}{% endif %}"
)
VICUNA = (
    '{% if messages[0]["role"] != "system" %}{{ "A chat between a curious user and an artificial intelligence '
    "assistant. The assistant gives helpful, detailed, and polite answers to the user's questions.\" }}{% endif %}"
    "{% for message in messages %}"
    "{% if message['role'] == 'system' %}{{ message['content'] }}"
    "{% elif message['role'] == 'assistant' %}{{ 'ASSISTANT:' + message['content'] + eos_token }}"
    "{% else %}{{ 'USER: ' + message['content'] + ' ' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'ASSISTANT:' }}{% endif %}"
)
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Alpaca's own prompts, whose first sentence says whether the question has an input under a heading.
STANFORD_ALPACA = START + ALPACA.replace(
    "describes a task. ",
    "describes a task' }}{% if '\\n\\n### Input:\\n' in messages[0]['content'] %}"
    "{{ ', paired with an input that provides further context' }}{% endif %}{{ '. ",
)
NONE = (
    START + "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
FORMATS = {"alpaca": ALPACA, "stanford_alpaca": STANFORD_ALPACA, "vicuna": VICUNA, "chatml": CHATML, "none": NONE}
WITH_START_TOKEN = (PLAIN, ALPACA)
"""These begin with the tokenizer's start token, where it puts one before plain text."""
