"""Finding a checkpoint's folder, and reading its JSON."""

import json
import os
from pathlib import Path
from typing import Any

from jspec.errors import JspecError, first_line

WANTED = ["config.json", "generation_config.json", "model*.safetensors*", "*token*", "*.jinja"]


def locate(name: str | os.PathLike[str], role: str) -> Path:
    """Return a local folder as it is, or download a hub id. `role` names it in errors."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise JspecError(f"The {role} must be a hub id or a folder, not {name!r}.")
    folder = Path(name).expanduser()
    if os.path.isdir(folder):
        return folder
    if os.path.exists(folder):
        raise JspecError(f"The {role} {str(name)!r} is a file; give the folder that holds it.")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise JspecError(f"The {role} folder {str(name)!r} does not exist.")
    return _download(name, role)


def _download(repo_id: str, role: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repo_id, allow_patterns=WANTED))
    except errors.GatedRepoError as error:
        raise JspecError(
            f"The {role} {repo_id!r} is gated; accept its terms on the hub and set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise JspecError(
            f"Unknown {role} {repo_id!r}: it is neither a folder nor a hub id that you can read. "
            "Check the spelling, and HF_TOKEN if it is private."
        ) from error
    except Exception as error:  # Each HTTP library that the hub client has used raises its own.
        raise JspecError(
            f"Could not download the {role} {repo_id!r}; check the name and the network, or give "
            f"a local folder ({first_line(error.__cause__ or error)})."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise JspecError(f"{path.parent} has no {path.name}.") from error
    except (OSError, ValueError) as error:
        raise JspecError(f"Could not read {path} as JSON: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise JspecError(f"{path} must hold a JSON object.")
    return content
