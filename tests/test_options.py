import pytest

from ftlaunch.commands.options import Parser
from ftlaunch.findings import Refusal


@pytest.mark.parametrize(
    ("takes_settings", "word", "fix"),
    [(True, "--lr", "write train.lr=VALUE"), (False, "hardware.threads=1", "it takes no settings")],
)
def test_a_misplaced_setting_gets_its_own_fix(takes_settings, word, fix):
    parser = Parser("any", None)
    if takes_settings:
        parser.add_overrides()
    with pytest.raises(Refusal) as refusal:
        parser.parse([word])
    assert fix in refusal.value.findings[0].fix
