"""A command line as a pod's arguments: text stays text, and a secret becomes a reference to its variable."""

import re
from dataclasses import dataclass, field

from ftlaunch.common.secrets import MASK, REFERENCE, concealed_words
from ftlaunch.config.storing import LEARNED_TEXT
from ftlaunch.findings import Refusal, refuse

_LEARNED = re.compile(rf"\+*(tokenizer\.[\w.]+|data\.({'|'.join(LEARNED_TEXT)}))=")


def escaped(text: str) -> str:
    """The kubelet replaces `$(NAME)` by a variable, and `$$` by `$`."""
    return text.replace("$", "$$")


@dataclass
class PodWords:
    arguments: list[str] = field(default_factory=list)
    secret_names: list[str] = field(default_factory=list)
    """The variables that the pods must get from a Secret."""

    def add(self, words: list[str]) -> None:
        for word, hidden in zip(words, concealed_words(words), strict=True):
            if _LEARNED.match(word):  # It becomes tokens, whatever it looks like.
                hidden = word
            names = self.note_secrets(word, hidden)
            argument = escaped(hidden)
            for name in names:
                argument = argument.replace(escaped(f"<${name}>"), f"$({name})")
            self.arguments.append(argument)

    def note_secrets(self, text: str, hidden: str) -> list[str]:
        """Returns the variables that concealing has put into a text. Refuses a secret that no variable holds."""
        if hidden.count(MASK) > text.count(MASK):
            raise _secret_as_text(next(line for line in hidden.splitlines() if MASK in line).strip())
        names = [match[1] for match in REFERENCE.finditer(hidden) if match[0] not in text]
        self.secret_names = sorted({*self.secret_names, *names})
        return names


def _secret_as_text(where: str) -> Refusal:
    message = f"the job has a secret ({where}), and anyone who may list pods can read a manifest"
    fix = (
        "give it here as a variable, such as $MY_TOKEN; put it into a Secret under that key, "
        "and name the Secret with kubernetes.env_from"
    )
    return refuse("kubernetes", message, fix)
