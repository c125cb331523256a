"""Finding a checkpoint's folder, and reading its JSON."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jspec.errors import JspecError, first_line

ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
SAVED_HEAD = (
    "jspec_drafter"  # the folder, beside a model's weights, of a head that was saved with it
)
# The lack of any other file is either harmless or an error later on.
ESSENTIAL_FILES = ["config.json", GENERATION_CONFIG, ADAPTER_CONFIG]
SMALL_FILES = [
    *ESSENTIAL_FILES,
    *("*.index.json", "preprocessor_config.json", "processor_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    *("quant_model_description.json", "tokenizer*.json", "tokenizer.model", "vocab.json"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "mask_embedding.pt"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    f"{SAVED_HEAD}/config.json",
]
NO_GGUF = (
    "jspec does not read GGUF. Give the hub id or folder of the model in transformers' format: a "
    "config.json with safetensors, plain or in FP8, int8, GPTQ, AWQ or compressed-tensors."
)


class Source(NamedTuple):
    """A checkpoint's folder. For a hub id, only configs and tokenizer are downloaded at first."""

    folder: Path
    role: str  # what to call it in errors
    repo_id: str | None = None

    @property
    def config_file(self) -> Path:
        return self.folder / "config.json"

    @property
    def name(self) -> str:
        return self.repo_id or str(self.folder.resolve())

    def small_files(self) -> list[Path]:
        return [path for pattern in SMALL_FILES for path in self.folder.glob(pattern)]

    def has(self, names: Sequence[str]) -> bool:
        """Return whether these files are all in the folder, after downloading any that it lacks."""

        def lacking() -> list[str]:
            return [name for name in names if not (self.folder / name).exists()]

        if self.repo_id and lacking():  # The folder is named after its commit.
            _download(self.repo_id, self.role, lacking(), revision=self.folder.name)
        return not lacking()


def locate(name: str | os.PathLike[str], role: str, revision: str | None = None) -> Source:
    """Take a local folder as it is, or download a hub id's configs and tokenizer."""
    refusal = JspecError(f"Could not load the {role} {str(name)!r}: {NO_GGUF}")
    if re.search(r"\.gguf$|gguf:\w+$", str(name).lower()) and not os.path.isdir(str(name)):
        raise refusal
    source = _locate(name, role, revision)
    # Some repositories of GGUF files have a config.json, but those have no tokenizer.
    usable = any(source.folder.glob("tokenizer*.json")) and source.config_file.exists()
    gguf = any(source.folder.glob("*.gguf")) or (source.repo_id or "").lower().endswith("gguf")
    if gguf and not (usable or any(source.folder.glob("*.safetensors*"))):
        raise refusal
    return source


def _locate(name: str | os.PathLike[str], role: str, revision: str | None) -> Source:
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise JspecError(f"The {role} must be a hub id or a folder, not {name!r}.")
    if revision is not None and not (isinstance(revision, str) and revision.strip()):
        raise JspecError(
            f"The {role}'s revision must be a branch, tag or commit, not {revision!r}."
        )
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        if revision is not None:
            raise JspecError(f"The {role} {str(name)!r} is a folder; only a hub id has a revision.")
        return Source(folder, role)
    if os.path.exists(folder):
        raise JspecError(f"The {role} {str(name)!r} is a file; give the folder that holds it.")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise JspecError(f"The {role} folder {str(name)!r} does not exist.")
    options = {"revision": revision} if revision else {}
    return Source(
        _download(name, role, SMALL_FILES, tqdm_class=_quiet_bar(), **options), role, name
    )


def _quiet_bar() -> type:
    from tqdm import tqdm

    class Quiet(tqdm):
        def __init__(self, *arguments: Any, **options: Any):
            options.pop("name", None)  # the hub client's own option
            options["disable"] = True
            super().__init__(*arguments, **options)

    return Quiet


def _download(repo_id: str, role: str, patterns: list[str], **options: Any) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repo_id, allow_patterns=patterns, **options))
    except errors.GatedRepoError as error:
        raise JspecError(
            f"The {role} {repo_id!r} is gated; accept its terms on the hub and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise JspecError(
            f"The {role} {repo_id!r} has no revision {options.get('revision', 'main')!r}."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise JspecError(
            f"Unknown {role} {repo_id!r}: it is neither a folder nor a hub id that you can read. "
            "Check the spelling, and HF_TOKEN if it is private."
        ) from error
    except Exception as error:  # The exception type depends on the hub client's HTTP library.
        # Offline, the client refuses a cache that lacks any match, and transformers fetches fewer.
        if patterns is SMALL_FILES and hasattr(error, "snapshot_path"):
            return _download(repo_id, role, ESSENTIAL_FILES, **options)
        raise JspecError(
            f"Could not download the {role} {repo_id!r}; check the name and the network, or give "
            f"a local folder ({first_line(error.__cause__ or error)})."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise JspecError(f"{path.parent} has no {path.name}.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise JspecError(f"Could not read {path} as JSON: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise JspecError(f"{path} must hold a JSON object.")
    return content
