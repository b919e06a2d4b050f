"""Writes the pages that are made from the schema and the signature table."""

from pathlib import Path

from ftlaunch.config.keys import all_keys, default_of, describe_type
from ftlaunch.failures.causes import CAUSES

DOCS = Path(__file__).parent.parent / "docs"
MADE = "<!-- Made by `make docs`; edit scripts/write_docs.py. -->"


def configuration() -> str:
    rows = ""
    for key, field in all_keys().items():
        default = str(default_of(field)).replace("None", "null").replace("True", "true").replace("False", "false")
        rows += (
            f"| `{key}` | {describe_type(field.type).replace(' |', ',')} | `{default}` | {field.metadata['doc']} |\n"
        )
    return f"""{MADE}
# Configuration

Settings are layered: the defaults below, the recipe, your YAML file, the command line. `ftlaunch --cfg job` prints the
result.

```yaml
# mine.yaml, for `ftlaunch mine.yaml train.lr=1e-4`
recipe: sft_qlora
data:
  path: train.csv
  prompt: "Q: {{question}}"
  response: answer
```

Text needs only the shell's quotes, as in `data.prompt="Q: {{question}}, in short"`. Lists are `key=[a,b]`, and `~key`
restores the default. Hydra's `defaults` lists and `${{...}}` work, but `${{...}}` is never evaluated in paths of data,
prompts, templates or SLURM lines. `eval "$(ftlaunch completion bash)"` completes commands and keys; zsh and fish have
scripts too.

| Key | Takes | Default | Meaning |
|---|---|---|---|
{rows}"""


def troubleshooting() -> str:
    rows = "".join(f"| `{name}` | {cause.meaning} | {cause.action} | {cause.fix} |\n" for name, cause in CAUSES.items())
    return f"""{MADE}
# Troubleshooting

These causes name `failure` events, the answers of `ftlaunch diagnose LOG`, and findings. [Recovery](recovery.md)
explains the actions. Each worker's full output is in `RUN/logs/`.

| Cause | Meaning | Action | If it persists |
|---|---|---|---|
{rows}"""


PAGES = {"configuration.md": configuration, "troubleshooting.md": troubleshooting}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
