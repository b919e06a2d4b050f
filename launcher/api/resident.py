"""The process behind a `Run`: it takes one command after another, and keeps the last model loaded between them.

Each line that it reads has a command's words and its input. It answers with a line that has the command's JSON.
"""

import importlib
import io
import json
import os
import sys
from contextlib import redirect_stdout

from ftlaunch.common.terminal import findings_json
from ftlaunch.failures.diagnosis import refusal_from
from ftlaunch.findings import Refusal
from ftlaunch.inference import models


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # What a library prints must not be taken for an answer.
    models.keep_last_model()
    for line in sys.stdin:
        request = json.loads(line)
        os.chdir(request["folder"])
        command, *words = request["words"]
        printed = io.StringIO()
        try:
            with redirect_stdout(printed):
                importlib.import_module(f"ftlaunch.commands.{command}").main([*words, "--json"])
            answer = {"result": json.loads(printed.getvalue())}
        except (Refusal, OSError) as problem:
            answer = findings_json(refusal_from(problem).findings)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
