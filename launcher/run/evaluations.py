"""The scores that `ftlaunch eval` has stored with a run, for each file that it has scored."""

from pathlib import PurePath
from typing import Any

from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import stored

Scorecard = dict[str, Any]
SUMMARY_FIELDS = ("data", "rows", "seen", "step", "weights", "original", "tuned", "intervals")


def scorecards(run: RunFolder) -> list[Scorecard]:
    """Returns the scores of the newest evaluation, after those of other files with the same weights."""
    newest = stored(run.eval_file)
    others = newest.get("others")
    return [each for each in [*(others if isinstance(others, list) else []), newest] if _has_scores(each)]


def scorecards_beside(run: RunFolder, new: Scorecard) -> list[Scorecard]:
    """Returns the stored scores that stay when `new` is stored: those of its weights on other files."""
    return [
        {field: each[field] for field in SUMMARY_FIELDS if field in each}
        for each in scorecards(run)
        if each.get("weights") == new["weights"] and each.get("step") == new["step"] and each.get("data") != new["data"]
    ]


def short_names(cards: list[Scorecard]) -> list[str]:
    """Names each one's file without its folders, except for as many as it takes to tell the files apart."""
    paths = [PurePath(str(card.get("data", ""))).parts for card in cards]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def _has_scores(card: Any) -> bool:
    return isinstance(card, dict) and all(isinstance(card.get(side), dict) for side in ("original", "tuned"))
