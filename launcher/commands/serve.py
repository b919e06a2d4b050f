"""Serves the tuned model behind OpenAI's API, with streaming and tool calls, and prompts it as training did."""

import ipaddress
import os
import socket
from importlib.util import find_spec

from ftlaunch.commands.options import Parser, open_run_or_model, open_trained, require_generation
from ftlaunch.common.terminal import err, install_extra, say
from ftlaunch.findings import Exit, refuse

KEY_VARIABLE = "FTLAUNCH_API_KEY"


def main(argv: list[str]) -> int:
    parser = Parser("serve", __doc__)
    parser.add_run_or_model()
    parser.add_overrides()
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument("--host", default="127.0.0.1", help="default: only this machine can connect")
    parser.add_argument("--api-key", metavar="KEY", help=f"clients must send it; default: ${KEY_VARIABLE}")
    parser.add_argument("--step", type=int, help="use this checkpoint")
    arguments = parser.parse(argv)
    api_key = (arguments.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
    run = open_run_or_model(arguments.run, arguments.overrides)
    config = run.config(arguments.overrides)
    require_generation(run, arguments.run)
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise refuse("missing_package", "serve needs the extra of that name", install_extra("serve"))
    with _bound(arguments.host, arguments.port) as listener:
        if not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            message = f"on {arguments.host or 'every address'}, other machines could use the model without a key"
            raise refuse("usage", message, f"set {KEY_VARIABLE}, or add --api-key KEY")
        say("loading the model ...", console=err)  # Also into a log, which is where a server's output often goes.
        from ftlaunch.serving.server import Server  # It imports torch.

        server = Server(open_trained(run, config, arguments.step), api_key)
        return Exit.DONE if server.run(listener) else Exit.FAILED


def _bound(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as problem:
        message = f"cannot listen on {host}, port {port}: {problem}"
        raise refuse("usage", message, "choose another --port or --host") from None
