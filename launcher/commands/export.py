"""Writes one merged model, with its tokenizer, chat template, generation config and a model card."""

from dataclasses import replace
from pathlib import Path

from ftlaunch.commands.options import Parser, require_generation
from ftlaunch.common.outputs import locked
from ftlaunch.common.system import on_stop_signals
from ftlaunch.common.terminal import print_findings, say_labelled, say_waiting
from ftlaunch.export.folder import check_folder, leftover_warnings
from ftlaunch.export.llama_cpp import CONVERTED_TYPES, INSTALL, QUANTIZED_TYPES, find_llama_cpp
from ftlaunch.findings import Exit, note
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.protection import check_outside_runs


def main(argv: list[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="where the model goes")
    parser.add_argument("--overwrite", action="store_true", help="replace the model in FOLDER; its other files stay")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="default: the precision of training")
    parser.add_argument(
        "--original-weights",
        action="store_true",
        help="after QLoRA, merge into the weights as they were before quantizing",
    )
    parser.add_argument("--step", type=int, help="use this checkpoint")
    parser.add_argument("--gguf", action="store_true", help="also write model.gguf and an Ollama Modelfile")
    parser.add_argument("--gguf-type", type=str.lower, choices=CONVERTED_TYPES + QUANTIZED_TYPES, help="default: f16")
    parser.add_argument("--llama-cpp", type=Path, help="its checkout or installation; default: $LLAMA_CPP, or the PATH")
    arguments = parser.parse(argv)
    run = RunFolder.open(arguments.run)
    folder = arguments.folder.expanduser().resolve()
    check_outside_runs(folder, [run])
    check_folder(folder, arguments.overwrite)
    if arguments.gguf or arguments.gguf_type:
        require_generation(run, arguments.run)
    gguf_type = arguments.gguf_type or "f16"
    llama_cpp = find_llama_cpp(arguments.llama_cpp, gguf_type) if arguments.gguf or arguments.gguf_type else None

    say_waiting("loading the model")
    from ftlaunch.export.export import export
    from ftlaunch.inference.models import TrainedRun  # These import torch.

    trained = TrainedRun.open(run, run.config(), arguments.step)
    if arguments.original_weights and trained.config.model.quantization != "none":
        trained = replace(trained, config=run.config(["model.quantization=none"]))
        message = (
            "the adapter was trained on quantized weights, so this export answers a little differently from the run"
        )
        print_findings([note("export", message)])
    if trained.checkpoint:
        say_labelled("using", f"the checkpoint of step {trained.checkpoint}")
    on_stop_signals(_stop)
    with locked(folder):
        check_folder(folder, arguments.overwrite)  # Another export may have ended since.
        exported = export(trained, folder, arguments.dtype, llama_cpp, gguf_type)
    say_labelled("checked", f"it {exported.verdict}")
    print_findings(exported.findings)
    if check := exported.gguf:
        say_labelled("checked", f"model.gguf {check.verdict}")
        answers = f"the tuned model's answer to {check.same} of {check.prompts} prompts"
        say_labelled("checked", f"llama.cpp gives {answers}, and ends {check.stopped} by itself")
        print_findings(check.findings)
    elif llama_cpp:
        reason = "only decoder-only models of text are" if llama_cpp.server else "llama-server is missing"
        print_findings([note("gguf", f"model.gguf was not tried: {reason}", "" if llama_cpp.server else INSTALL)])
    if llama_cpp and trained.record.data.images:
        fix = "for images, llama.cpp also needs the file that its converter writes from this folder with --mmproj"
        print_findings([note("gguf", "model.gguf holds only the model's text side", fix)])
    print_findings(leftover_warnings(folder))
    say_labelled("exported", str(arguments.folder))
    return Exit.DONE


def _stop(number: int, _frame: object) -> None:
    """Unwinds, so that the half-written folder is removed. The status is the one that a shell gives a signal."""
    raise SystemExit(128 + number)
