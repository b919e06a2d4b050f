"""Writes the rows of FILE to OUT, each with a `prediction`. After an interruption, the same command continues."""

from pathlib import Path

from ftlaunch.commands.options import Parser, note_missing_tools, open_run_or_model, open_trained
from ftlaunch.common.outputs import Output
from ftlaunch.common.system import on_stop_signals
from ftlaunch.common.terminal import err, findings_json, print_findings, print_json, say, say_labelled, say_waiting
from ftlaunch.config.overrides import keys_set_by
from ftlaunch.config.schema import SourceConfig
from ftlaunch.data.readers.sources import would_read
from ftlaunch.findings import Exit, note, refuse
from ftlaunch.inference.renamed_columns import with_trained_templates
from ftlaunch.prediction.tables.writing import ENDINGS
from ftlaunch.run.protection import check_outside_runs


def main(argv: list[str]) -> int:
    parser = Parser("predict", __doc__, json=True)
    parser.add_run_or_model()
    parser.add_argument("file", metavar="FILE", help="whatever data.path takes; it needs no answers")
    parser.add_overrides()
    parser.add_argument("-o", "--out", type=Path, required=True, help=f"ends in one of {', '.join(ENDINGS)}")
    parser.add_argument("--overwrite", action="store_true", help="replace an OUT that is yours, or that you edited")
    parser.add_argument(
        "--free", action="store_true", help="answer freely, also where the data shows labels or a schema"
    )
    parser.add_argument("--schema", type=Path, metavar="FILE", help="hold each answer to this JSON Schema")
    parser.add_argument("--step", type=int, help="use this checkpoint")
    arguments = parser.parse(argv)
    run = open_run_or_model(arguments.run, arguments.overrides)
    out = arguments.out.expanduser()
    config = with_trained_templates(run, run.config(arguments.overrides))
    if out.suffix.lower() not in ENDINGS or out.is_dir():
        raise refuse("usage", f"{out} is not a file of a known format", f"end it in one of {', '.join(ENDINGS)}")
    check_outside_runs(out, [run])
    if would_read(SourceConfig(path=arguments.file), out, held_out=True):
        raise refuse("usage", f"{out} is the file that is read, or would be among them", "give -o another name")
    output = Output(out, arguments.overwrite)
    output.check()

    say_waiting("reading the file")
    from ftlaunch.evaluation.json_answers import closed_fields
    from ftlaunch.generation.grammars import read_schema  # These import torch.
    from ftlaunch.prediction.prediction import open_prediction

    schema = read_schema(arguments.schema) if arguments.schema else None
    note_missing_tools(config)
    trained = open_trained(run, config, arguments.step)
    with open_prediction(
        trained, arguments.file, keys_set_by(arguments.overrides), output, arguments.free, schema
    ) as prediction:
        findings = prediction.file.findings
        labels = prediction.labels
        rows = prediction.file.count
        if labels:
            message = f"the data has a closed set of {len(labels.names):,} labels, so each prediction is one of them"
            findings.append(note("labels", f"{message}; --free lifts that"))
        if prediction.grammar and schema is None:
            message = "the data's answers are JSON, so each prediction is held to the schema that they show"
            if closed := closed_fields(prediction.schema or {}):
                message += f", with only the known values in {', '.join(closed)}"
            findings.append(note("schema", f"{message}; --schema names another, and --free lifts that"))
        if done := prediction.journal.done:
            findings.append(note("continued", f"{done:,} of {rows:,} rows were answered before"))
        print_findings(findings)
        on_stop_signals(_stop)
        try:
            problems = prediction.run()
        except KeyboardInterrupt:
            say(f"stopped after {prediction.journal.done:,} of {rows:,} rows; the same command continues", console=err)
            return Exit.STOPPED
    print_findings(problems)
    rows = prediction.table.row_count
    if arguments.json:
        print_json(
            findings_json(findings + problems)
            | {"out": str(out), "rows": rows, "labels": labels and labels.names, "added": list(prediction.table.added)}
        )
    else:
        say_labelled("wrote", f"{rows:,} rows to {out}")
    return Exit.DONE


def _stop(*_: object) -> None:
    raise KeyboardInterrupt
