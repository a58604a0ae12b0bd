"""Names that a user types: a path on this machine, or else a repository on the Hugging Face hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mpcore.errors import MpcoreError


def typed_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)


def may_be_hub_id(name: str) -> bool:
    """A name inside a folder that exists is a mistyped path: it must not fetch a stranger's files."""
    owner, slash, _ = name.partition("/")
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)) and not (slash and Path(owner).is_dir())


def fetch(name: str, files: Iterable[str], failure: type[MpcoreError], revision: str | None = None) -> Path:
    """The cache's folder with those of `files` that the repository has. The folder's name is the revision."""
    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.utils import tqdm

    class UnlessQuick(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files), tqdm_class=UnlessQuick))
    except Exception as error:  # the errors of the hub and of its HTTP client share no base
        reason = str(error).strip().partition("\n")[0]
        raise failure(f"{name} is not a path, and Hugging Face did not supply it: {reason}") from error
