"""Uploading a saved model or adapter to the Hub, and nothing else that lies in its folder."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import filter_repo_objects, validate_repo_id
from transformers.dynamic_module_utils import get_relative_import_files

from ..checkpoints.source import Source
from ..errors import InputError
from ..integrations.huggingface_hub import LOG_IN, explaining_push
from .cards import CARD_FILE, CHECKPOINT_LINE, public_card, public_name
from .remote_code import ENTRY

logger = logging.getLogger(__name__)

MANIFEST = "mm_export.json"  # lists the files that an export wrote
UPLOADED = """
    README.md LICENSE LICENSE.md LICENSE.txt NOTICE NOTICE.txt mm_export.json
    config.json generation_config.json llm_config.json vit_config.json
    model.safetensors model.safetensors.index.json model-*-of-*.safetensors ema.safetensors ae.safetensors
    pytorch_model.bin pytorch_model.bin.index.json pytorch_model-*-of-*.bin
    adapter_config.json adapter_model.safetensors adapter_model.bin
    tokenizer.json tokenizer_config.json tokenizer.model special_tokens_map.json added_tokens.json vocab.json merges.txt
    preprocessor_config.json processor_config.json mm_processor.json
    chat_template.jinja chat_template.json additional_chat_templates/*.jinja
""".split()  # noqa: SIM905
PATH_KEYS = ("name_or_path", "tokenizer_file", "vocab_file", "merges_file", "map_file")  # the ends of keys
# Left over from an earlier push, these would be loaded instead of a new model, or on top of it.
REPLACED_BY_A_MODEL = ["model.safetensors*", "model-*-of-*.safetensors", "adapter_config.json", "adapter_model.*"]


def push_to_hub(
    folder: str | os.PathLike[str], repo_id: str, *, private: bool | None = None, token: str | None = None
) -> str:
    """Upload an export, a saved model or an adapter, in one commit.

    Only the weights, configs, processor, code, licence and model card go up, without local paths. Data, reports,
    samples and checkpoints in the folder stay.

    Args:
        folder: The saved model or adapter.
        repo_id: `NAME` or `OWNER/NAME`. The repository is created if need be.
        private: `False` for a public repository, whether new or existing. By default only a private one is written to.
        token: One with write access. By default that of `hf auth login`.

    Returns:
        The repository's address.

    Example:
        ```python
        mm_models.push_to_hub("my-model", "my-name/my-model")
        ```
    """
    folder = Path(folder).expanduser()
    is_model = (folder / "config.json").is_file()
    if not is_model and not (folder / "adapter_config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json or adapter_config.json. Name a saved model or adapter.")
    repo_id = check_push(repo_id, private=private, token=token)
    files = public_files(folder, repo_id)
    api = HfApi(token=token)
    with explaining_push(repo_id):
        address = api.create_repo(repo_id, private=private is not False, exist_ok=True)
        present = api.list_repo_files(repo_id)
        base = Source.of(folder).json("adapter_config.json").get("base_model_name_or_path")
        if not is_model and "config.json" in present and base != repo_id:
            raise InputError(
                f"{repo_id} holds a whole model, on which this adapter would be loaded in place of its own base. "
                "Push it under another name."
            )
        earlier = filter_repo_objects(present, allow_patterns=REPLACED_BY_A_MODEL)
        operations: list[CommitOperation] = [
            *(CommitOperationAdd(name, content) for name, content in files.items()),
            *(CommitOperationDelete(name) for name in earlier if is_model and name not in files),
        ]
        api.create_commit(repo_id, operations, commit_message="Upload with mm_models")
    return str(address)


def public_files(folder: Path, repo_id: str) -> dict[str, Path | bytes]:
    paths = [path for pattern in UPLOADED for path in sorted(folder.glob(pattern))]
    if (entry := folder / f"{ENTRY}.py").is_file():
        paths += [entry, *map(Path, get_relative_import_files(entry))]
    files: dict[str, Path | bytes] = {
        path.relative_to(folder).as_posix(): public_config(path) if path.match("*config.json") else path
        for path in paths
    }
    if CARD_FILE in files:
        files[CARD_FILE] = public_card(folder).replace(f"\n{CHECKPOINT_LINE}", f'\ncheckpoint = "{repo_id}"').encode()
    if kept := sorted({path.name for path in folder.iterdir()} - {name.partition("/")[0] for name in files}):
        logger.info(f"Not uploaded: {', '.join(kept)}")
    return files


def public_config(file: Path) -> bytes:
    """A config with only the last part of each local path, such as that of an adapter's base model."""

    def public(keys: dict[str, Any]) -> dict[str, Any]:
        paths = {key: value for key, value in keys.items() if key.endswith(PATH_KEYS) and isinstance(value, str)}
        return keys | {key: public_name(path) for key, path in paths.items()}

    content = file.read_bytes()
    with suppress(ValueError):  # that of BAGEL's older downloads is not JSON
        if (config := json.loads(content, object_hook=public)) != json.loads(content):
            return (json.dumps(config, indent=2) + "\n").encode()
    return content


def check_push_options(push: str | None, private: bool | None) -> None:
    """For a job that can end in a push."""
    if push is not None:
        check_push(push, private=private)
    elif private is not None:
        raise InputError("`private` says who sees the repository. Name one with `push`.")


def check_push(repo_id: str, *, private: bool | None = None, token: str | None = None) -> str:
    """Before a long job, raise what would stop its push. Creates nothing, and returns the name with its owner."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise InputError(
            f"{repo_id!r} is not a repository name. Write NAME or OWNER/NAME, in letters, digits, '-', '_' and '.'."
        ) from None
    api = HfApi(token=token)
    with explaining_push(repo_id):
        user = api.whoami()
        repo_id = repo_id if "/" in repo_id else f"{user['name']}/{repo_id}"
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise PermissionError(f"Cannot push to {repo_id}: your token can only read. {LOG_IN}")
        try:
            is_public = not api.model_info(repo_id).private
        except RepositoryNotFoundError:
            owners = [user["name"], *(organisation["name"] for organisation in user.get("orgs", []))]
            if repo_id.partition("/")[0].lower() not in map(str.lower, owners):
                raise PermissionError(f"Cannot create {repo_id}. Put it under {' or '.join(owners)}.") from None
            return repo_id
        api.auth_check(repo_id, write=True)
    if is_public and private is not False:
        raise InputError(f"{repo_id} exists and is public. Choose another name, or publish with `private=False`.")
    if not is_public and private is False:
        raise InputError(f"{repo_id} exists and is private. Make it public in its settings, or drop `private=False`.")
    return repo_id
