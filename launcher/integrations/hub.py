"""Uploads to the hub. These run in children, so a hub that hangs can be left behind."""

import time
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ftlaunch.common.secrets import redacted
from ftlaunch.findings import Finding, error, warning
from ftlaunch.run.folder import RunFolder

BACK_OFF_SECONDS = (1, 5, 20)
LOG_IN = "run `hf auth login` with a token that may write, or set HF_TOKEN"


def _reason(problem: Exception) -> str:
    return redacted(f"{type(problem).__name__}: {' '.join(str(problem).split())}")[:300]


def _is_denied(problem: Exception) -> bool:
    return isinstance(problem, HfHubHTTPError) and problem.response.status_code in (400, 401, 403, 404)


def check_access(hub: dict[str, Any]) -> list[Finding]:
    """Creates the repository, which is the only proof that the token may. A hub that is down is only a warning."""
    if not get_token():
        return [error("access", f"hub.repo={hub['repo']} needs a token", LOG_IN)]
    api = HfApi()
    try:
        repo = api.create_repo(hub["repo"], private=hub["private"], exist_ok=True).repo_id
        api.auth_check(repo, write=True)
        if hub["private"] and not api.repo_info(repo).private:
            message = f"{repo} already exists and is public"
            return [error("access", message, "choose another hub.repo, or add hub.private=false")]
    except HFValidationError:
        return [error("config", f"hub.repo={hub['repo']} is not a repository's name", "write USER/NAME")]
    except Exception as problem:
        if _is_denied(problem):
            return [error("access", f"your token may not write to {hub['repo']} ({_reason(problem)})", LOG_IN)]
        return [warning("network", f"the hub cannot be reached ({_reason(problem)}); the upload is tried at the end")]
    return []


def upload(argument: dict[str, Any]) -> dict[str, str]:
    """Returns `url`, or `problem`."""
    run, hub, api = RunFolder(Path(argument["run"])), argument["hub"], HfApi()
    for pause in (*BACK_OFF_SECONDS, None):
        try:
            if denied := [finding for finding in check_access(hub) if finding.level == "error"]:
                return {"problem": denied[0].message}
            repo = api.create_repo(hub["repo"], private=hub["private"], exist_ok=True)
            api.upload_folder(repo_id=repo.repo_id, folder_path=run.model, commit_message=f"Train {run.path.name}")
            return {"url": redacted(str(repo))}
        except Exception as problem:
            if pause is None or _is_denied(problem):
                return {"problem": _reason(problem)}
            time.sleep(pause)
    raise AssertionError
