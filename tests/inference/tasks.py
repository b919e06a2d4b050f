import json
from pathlib import Path

INPUTS = Path(__file__).parent / "inputs"
TEAMS = {"money": "billing", "order": "shipping", "things": "technical help", "apples": "technical", "dog": "returns"}
"""By the word that gives them away. One label begins another."""
TICKETS = [(f"Ticket {n} is about my {word}", team) for n in range(30) for word, team in TEAMS.items()]
SWAPPED = {12: "returns", 53: "billing", 96: "shipping"}
"""Wrong labels, by their line in train.csv."""


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


TOOLS = read_lines(INPUTS / "tools.jsonl")[0]["tools"]
