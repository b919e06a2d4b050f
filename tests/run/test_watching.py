"""A run is followed while it trains: by its page, and by `status --watch`."""

import signal

from tests.driving import PACED, finish, started, wait_for, wait_for_step

RELOADS = '<meta http-equiv="refresh"'


def test_the_page_reloads_itself_and_status_watches_until_the_end(job, tmp_path):
    run = tmp_path / "run"
    page = run / "report.html"
    with started(*job, PACED, "train.max_steps=10000", f"run.dir={run}") as launch:
        wait_for_step(run, 1, launch)
        with started("status", run, "--watch", "--exit-status") as watching:
            wait_for(page.exists, launch)
            assert RELOADS in page.read_text()
            launch.send_signal(signal.SIGTERM)
            finish(launch, expect=75)
            seen = finish(watching, expect=75)
    assert RELOADS not in page.read_text() and not (run / "report-kept.html").exists()
    assert seen.startswith("step ") and "stopped" in seen
