"""What `checkpoint.mirror` may name. Nothing here touches the store."""

import re
from dataclasses import replace
from pathlib import Path

import xxhash

from ftlaunch.common.urls import CREDENTIAL, CREDENTIAL_FIX
from ftlaunch.config.schema import Config
from ftlaunch.findings import refuse


def checked_location(text: str) -> str:
    """Returns the URL, or the folder's absolute path."""
    text = text.removeprefix("file://")
    if re.match(r"[\w@.-]{2,}:", text) and not re.search(r"://.*[^/]", text):  # One letter is a Windows drive.
        fix = "write it as in s3://bucket/job or sftp://me@host/folder, or name a folder"
        raise refuse("mirror", f"checkpoint.mirror={text} is not a whole URL", fix)
    if "://" not in text:
        return str(Path(text).expanduser().absolute())
    if CREDENTIAL.search(text):
        raise refuse(
            "mirror", "checkpoint.mirror holds a credential or a query, which the run would store", CREDENTIAL_FIX
        )
    if text.startswith("memory://"):
        raise refuse("mirror", "a mirror in memory would be lost with the run", "name a folder, or s3://bucket/job")
    return text.rstrip("/")


def with_checked_mirror(config: Config) -> Config:
    if not config.checkpoint.mirror:
        return config
    location = checked_location(config.checkpoint.mirror)
    for path in filter(None, (config.data.path, *(source.path for source in config.data.sources))):
        if location.startswith(path.rstrip("/") + "/"):
            message = f"the mirror {location} lies in {path}, so its files would be read as data"
            raise refuse("mirror", message, "choose a place beside the data, or name the data's files with a glob")
    return replace(config, checkpoint=replace(config.checkpoint, mirror=location))


def check_apart(location: str, run: Path) -> None:
    folder = Path(location).resolve()
    run = run.resolve()
    if "://" not in location and (folder.is_relative_to(run) or run.is_relative_to(folder)):
        message = f"the mirror {location} and the run folder {run} overlap"
        raise refuse("mirror", message, "set checkpoint.mirror to a folder on another disk, or choose another run.dir")


def folder_name(config: Config) -> str:
    """Names the run folder after the mirror, so that the same command finds it again."""
    location = checked_location(str(config.checkpoint.mirror))
    return f"{config.recipe}-mirrored-{xxhash.xxh32_hexdigest(location.encode())}"
