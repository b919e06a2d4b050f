"""Prints a completion script. Load it with `eval "$(ftlaunch completion bash)"`, or `| source` in fish."""

import sys

from ftlaunch.commands import COMMANDS
from ftlaunch.commands.options import Parser
from ftlaunch.config.compose import group_options
from ftlaunch.config.keys import all_keys, alternatives, choices_of
from ftlaunch.findings import Exit

BASH = """_ftlaunch() {
  local word="${COMP_LINE:0:COMP_POINT}" words="WORDS"
  word="${word##* }"
  if [[ $word == *=* ]]; then
    COMPREPLY=($(compgen -W "CHOICES" -- "$word"))
    [[ -n $ZSH_VERSION ]] || COMPREPLY=("${COMPREPLY[@]#*=}")
  else
    COMPREPLY=($(compgen -W "$words" -- "$word"))
    [[ ${COMPREPLY[0]} == *= && -z $ZSH_VERSION ]] && compopt -o nospace 2>/dev/null
  fi
  return 0
}
complete -o default -F _ftlaunch ftlaunch
"""
SCRIPTS = {
    "bash": BASH,
    "zsh": "autoload -U +X bashcompinit && bashcompinit\n" + BASH,
    "fish": "complete -c ftlaunch -a 'WORDS CHOICES'\n",
}


def main(argv: list[str]) -> int:
    parser = Parser("completion", __doc__)
    parser.add_argument("shell", choices=SCRIPTS)
    shell = parser.parse(argv).shell
    flags = ("--help", "--json", "--multirun", "--config-dir", "--config-name")
    words = [*COMMANDS, *flags, *(f"{key}=" for key in all_keys())]
    choices = [f"{group}={name}" for group in ("recipe", "example", "slurm") for name in group_options(group)]
    for key, field in all_keys().items():
        switches = ["true", "false"] if bool in alternatives(field.type) else []
        choices += [f"{key}={value}" for value in switches + choices_of(field.type)]
    sys.stdout.write(SCRIPTS[shell].replace("WORDS", " ".join(words)).replace("CHOICES", " ".join(choices)))
    return Exit.DONE
