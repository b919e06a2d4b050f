"""Uploads to the hub. These run in children, so a hub that hangs can be left behind."""

import time

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ftlaunch.common.secrets import redacted
from ftlaunch.config.schema import HubConfig
from ftlaunch.findings import Finding, Refusal, error, has_errors, refuse, warning
from ftlaunch.run.folder import RunFolder

BACK_OFF_SECONDS = (1, 5, 20)
LOG_IN = "run `hf auth login` with a token that may write, or set HF_TOKEN"


def _reason(problem: Exception) -> str:
    return redacted(f"{type(problem).__name__}: {' '.join(str(problem).split())}")[:300]


def _is_denied(problem: Exception) -> bool:
    return isinstance(problem, HfHubHTTPError) and problem.response.status_code in (400, 401, 403, 404)


def check_access(hub: HubConfig) -> list[Finding]:
    """Creates the repository, which is the only proof that the token may. A hub that is down is only a warning."""
    if not get_token():
        return [error("access", f"hub.repo={hub.repo} needs a token", LOG_IN)]
    api = HfApi()
    try:
        repo = api.create_repo(str(hub.repo), private=hub.private, exist_ok=True).repo_id
        api.auth_check(repo, write=True)
        if hub.private and not api.repo_info(repo).private:
            message = f"{repo} already exists and is public"
            return [error("access", message, "choose another hub.repo, or add hub.private=false")]
    except HFValidationError:
        return [error("config", f"hub.repo={hub.repo} is not a repository's name", "write USER/NAME")]
    except Exception as problem:
        if _is_denied(problem):
            return [error("access", f"your token may not write to {hub.repo} ({_reason(problem)})", LOG_IN)]
        return [warning("network", f"the hub cannot be reached ({_reason(problem)}); the upload is tried at the end")]
    return []


def upload(run: RunFolder, hub: HubConfig) -> str:
    """Uploads `model/`, and returns the repository's address."""
    api, pauses = HfApi(), list(BACK_OFF_SECONDS)
    while not has_errors(findings := check_access(hub)):
        try:
            repo = api.create_repo(str(hub.repo), private=hub.private, exist_ok=True)
            api.upload_folder(repo_id=repo.repo_id, folder_path=run.model, commit_message=f"Train {run.path.name}")
            return redacted(str(repo))
        except Exception as problem:
            if not pauses or _is_denied(problem):
                raise refuse("network", _reason(problem), "") from None
            time.sleep(pauses.pop(0))
    raise Refusal(*findings)
