"""Argument parsing that the commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ftlaunch.commands import CONFIG_ENDINGS
from ftlaunch.common.terminal import command_line, print_findings, say_waiting
from ftlaunch.config.schema import Config
from ftlaunch.findings import did_you_mean, note, refuse

if TYPE_CHECKING:
    from ftlaunch.inference.models import TrainedRun
    from ftlaunch.run.folder import RunFolder


class Parser(argparse.ArgumentParser):
    """Takes flags and `KEY=VALUE` words in any order, and refuses like every other check."""

    def __init__(self, command: str, description: str | None, *, json: bool = False, help: bool = True) -> None:
        super().__init__(f"ftlaunch {command}".strip(), description=description, allow_abbrev=False, add_help=help)
        if json:
            self.add_argument("--json", action="store_true", help="print one JSON value")

    def add_run_or_model(self) -> None:
        self.add_argument("run", metavar="RUN", help="a run; or a model's folder or hub id")

    def add_overrides(self, help: str = "see `ftlaunch --help`") -> None:
        self.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=help)

    def add_config(self, keys: str = "those of `ftlaunch --help`") -> None:
        self.add_overrides(f"{keys}; a FILE.yaml of them may come first")
        self.add_argument("--config-dir", "--config-path", "-cd", "-cp", help="a folder with your own YAML files")
        self.add_argument("--config-name", "-cn", help="your YAML file, which names only what differs")

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            flag = unknown[0].partition("=")[0]
            raise refuse("usage", f"`{self.prog}` does not take {flag}", self._fix_for(flag, "overrides" in arguments))
        if "config_name" in arguments and arguments.overrides and _is_config_file(arguments.overrides[0]):
            if arguments.config_name:
                raise refuse("usage", f"{arguments.overrides[0]} and --config-name are both given", "name one file")
            arguments.config_name = str(Path(arguments.overrides.pop(0)).expanduser().absolute())
        return arguments

    def _fix_for(self, word: str, takes_settings: bool) -> str:
        """Says what to type in place of a word that the command does not take."""
        from ftlaunch.config.keys import all_keys

        if word.startswith("-"):
            name = word.lstrip("-").replace("-", "_")
            keys = [key for key in all_keys() if name in (key, key.rpartition(".")[2])]
            if takes_settings and keys:
                return f"settings have no dashes: write {keys[0]}=VALUE"
            hint = "settings are KEY=VALUE" if takes_settings else "leave it out"
        else:
            hint = "it takes no settings" if word in all_keys() else "put text with spaces in quotes"
        return did_you_mean(word, self._option_string_actions, f"{hint}; see `{self.prog} --help`")

    def error(self, message: str) -> NoReturn:
        raise refuse("usage", message, f"see `{self.prog} --help`")


def _is_config_file(word: str) -> bool:
    return word.endswith(CONFIG_ENDINGS) and ("=" not in word or Path(word).is_file())


def config_from(arguments: argparse.Namespace, overrides: Sequence[str] | None = None) -> Config:
    from ftlaunch.config.compose import load_config  # Hydra takes 0.2 s to import.

    words = arguments.overrides if overrides is None else overrides
    return load_config(words, arguments.config_dir, arguments.config_name)


def split_command(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our own words, and the user's command after `--`."""
    words = list(argv)
    place = words.index("--") if "--" in words else len(words)
    return words[:place], words[place + 1 :]


def require_generation(run: "RunFolder", name: str) -> None:
    if run.config().task_spec.gives_scores:
        fix = f"score answers with `{command_line('ftlaunch', 'predict', name, 'FILE', '-o', 'scores.csv')}`"
        raise refuse("usage", f"{name} is a reward model, which does not generate text", fix)


def open_run_or_model(word: str, overrides: Sequence[str] = ()) -> "RunFolder":
    """Opens the run that `word` names. For a model's folder or hub id, it prepares a folder that serves as one."""
    from ftlaunch.inference.naming import named_run

    if run := named_run(word):
        return run
    say_waiting("opening the model")
    from ftlaunch.inference.given_models import folder_for  # It imports torch.

    return folder_for(word, overrides)


def open_trained(run: "RunFolder", config: Config, step: int | None) -> "TrainedRun":
    from ftlaunch.inference.given_models import open_weights  # It imports torch.

    trained = open_weights(run, config, step)
    if trained.checkpoint and not step:
        print_findings([note("checkpoint", f"the run is unfinished: using step {trained.checkpoint}")])
    return trained


def note_missing_tools(config: Config) -> None:
    """Says that a model which was trained in episodes is now asked without their tools."""
    if config.grpo.has_turns:
        message = "this model was trained with tools, and none is offered or run here unless a prompt brings its own"
        print_findings([note("tools", message, "`ftlaunch eval` plays whole episodes")])
