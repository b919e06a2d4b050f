import io

import pytest
from rich.console import Console

from ftlaunch.common import terminal


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_wait_is_announced_on_a_terminal_and_kept_out_of_logs(monkeypatch, is_terminal):
    monkeypatch.setattr(terminal, "err", Console(file=(written := io.StringIO()), force_terminal=is_terminal))
    terminal.say_waiting("loading the model")
    assert ("loading the model ..." in written.getvalue()) == is_terminal
