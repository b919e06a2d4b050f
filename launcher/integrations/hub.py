"""Uploads to the hub. These run in children, so a hub that hangs can be left behind."""

from huggingface_hub import HfApi, RepoUrl, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ftlaunch.common.secrets import redacted
from ftlaunch.common.terminal import reason_of
from ftlaunch.config.schema import HubConfig
from ftlaunch.findings import Finding, Refusal, refuse, warning
from ftlaunch.model.hub_retries import with_retries
from ftlaunch.model.source import ROPE_FILE
from ftlaunch.run.folder import RunFolder

DENIED = (400, 401, 403, 404)
MODEL_FILES = [
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-?????-of-?????.bin", "pytorch_model.bin.index.json", "model.gguf"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", ROPE_FILE, "last-stage/*"),
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*"),
]
"""What an upload removes from the repository, since an earlier model's would be loaded with or in place of the new."""
LOG_IN = "run `hf auth login` with a token that may write, or set HF_TOKEN"


def _own_repo(hub: HubConfig) -> RepoUrl:
    """Creates the repository, which is the only proof that the token may."""
    if not get_token():
        raise refuse("access", f"hub.repo={hub.repo} needs a token", LOG_IN)
    api = HfApi()
    try:
        repo = api.create_repo(str(hub.repo), private=hub.private, exist_ok=True)
        api.auth_check(repo.repo_id, write=True)
        if hub.private and not api.repo_info(repo.repo_id).private:
            message = f"{repo.repo_id} already exists and is public"
            raise refuse("access", message, "choose another hub.repo, or add hub.private=false")
    except HFValidationError:
        raise refuse("config", f"hub.repo={hub.repo} is not a repository's name", "write USER/NAME") from None
    except HfHubHTTPError as problem:
        if problem.response.status_code in DENIED:
            raise refuse("access", f"your token may not write to {hub.repo} ({reason_of(problem)})", LOG_IN) from None
        raise
    return repo


def check_access(hub: HubConfig) -> list[Finding]:
    """A hub that is down is only a warning."""
    try:
        _own_repo(hub)
    except Refusal as refusal:
        return refusal.findings
    except Exception as problem:
        message = f"the hub cannot be reached ({reason_of(problem)}); the upload is tried at the end"
        return [warning("network", message)]
    return []


def upload(run: RunFolder, hub: HubConfig) -> str:
    """Uploads `model/`, and returns the repository's address."""
    try:
        repo = with_retries(lambda: _own_repo(hub))
        message = f"Train {run.path.name}"
        with_retries(
            lambda: HfApi().upload_folder(
                repo_id=repo.repo_id, folder_path=run.model, commit_message=message, delete_patterns=MODEL_FILES
            )
        )
    except Refusal:
        raise
    except Exception as problem:
        raise refuse("network", reason_of(problem), "") from None
    return redacted(str(repo))
