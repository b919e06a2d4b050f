"""Serves the tuned model behind OpenAI's API, with streaming and tool calls, and prompts it as training did."""

import socket
from importlib.util import find_spec

from ftlaunch.commands.options import Parser, open_trained, require_generation
from ftlaunch.common.terminal import install_extra, say_waiting
from ftlaunch.findings import Exit, refuse
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("serve", __doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_overrides()
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument("--host", default="127.0.0.1", help="default: only this machine can connect")
    parser.add_argument("--step", type=int, help="use this checkpoint")
    arguments = parser.parse(argv)
    run = RunFolder.open(arguments.run)
    config = run.config(arguments.overrides)
    require_generation(run)
    if not all(map(find_spec, ("fastapi", "uvicorn", "openai"))):
        raise refuse("missing_package", "serve needs the extra of that name", install_extra("serve"))
    if run.record().shape.encoder_decoder:
        raise refuse("model", "transformers' server takes no encoder-decoder model", "use `ftlaunch predict`")
    with _bound(arguments.host, arguments.port) as listener:
        say_waiting("loading the model")
        from ftlaunch.inference.serving import serve  # It imports torch.

        return Exit.DONE if serve(open_trained(run, config, arguments.step), listener) else Exit.FAILED


def _bound(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as problem:
        message = f"cannot listen on {host}, port {port}: {problem}"
        raise refuse("usage", message, "choose another --port or --host") from None
