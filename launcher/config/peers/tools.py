"""Tells the tools' files apart, and says what one of their keys is called here."""

from collections.abc import Mapping
from typing import Any

from ftlaunch.config.peers.axolotl import AXOLOTL
from ftlaunch.config.peers.llama_factory import LLAMA_FACTORY
from ftlaunch.config.peers.rules import Differs, Noted, Stops, Tool
from ftlaunch.config.peers.trl import TRL

TOOLS = {tool.name: tool for tool in (AXOLOTL, LLAMA_FACTORY, TRL)}


def tool_of(tree: Mapping[str, Any]) -> Tool | None:
    if {"model_name_or_path", "dataset", "template"} <= tree.keys():
        return LLAMA_FACTORY
    return next((tool for tool in TOOLS.values() if tool.telling_keys & tree.keys()), None)


def hint_for(key: str) -> str | None:
    """The fix for someone who has typed a peer's key."""
    rule = next(filter(None, (tool.rule_for(key) for tool in TOOLS.values())), None)
    if isinstance(rule, Stops):
        return f"leave it out: ftlaunch lacks {rule.lacks}"
    if isinstance(rule, Noted | Differs):
        why = rule.text if isinstance(rule, Noted) else rule.how
        return f"leave it out: {why}" + (f" (see {rule.ours})" if rule.ours else "")
    return f"did you mean {rule.ours}?" if rule else None
