"""Prints the packaged, model-made support tickets as a CSV file: `python -m ftlaunch.examples.tickets`."""

import csv
import json
import sys
from importlib.resources import files

if __name__ == "__main__":
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["text", "category"])
    for line in (files("ftlaunch.configs") / "example/tickets.jsonl").read_text(encoding="utf-8").splitlines():
        ticket = json.loads(line)
        team = ticket["completion"].split()[1]
        table.writerow([ticket["prompt"], team])
