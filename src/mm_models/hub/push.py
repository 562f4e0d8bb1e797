"""Uploading a saved model or adapter to the Hub."""

import os
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import filter_repo_objects, validate_repo_id

from ..errors import InputError
from ..integrations.huggingface_hub import LOG_IN, explaining_push
from .card_text import CHECKPOINT_LINE
from .cards import CARD_FILE

# Hidden files, Python's caches, the Trainer's checkpoints and logs, and evaluations, which hold the user's data.
NOT_UPLOADED = [
    ".*",
    "*/.*",
    "*__pycache__/*",
    "checkpoint-*/*",
    "runs/*",
    "evaluation*.html",
    "*.scores.json",
    "completions/*",
]
# Left over from an earlier push, these would be loaded instead of a new model, or on top of it.
REPLACED_BY_A_MODEL = ["model.safetensors*", "model-*-of-*.safetensors", "adapter_config.json", "adapter_model.*"]


def push_to_hub(
    folder: str | os.PathLike[str], repo_id: str, *, private: bool | None = None, token: str | None = None
) -> str:
    """Upload an export, a saved model or an adapter in one commit, and return the repository's address.

    A new repository is private unless `private=False`. An existing one keeps its visibility.
    """
    folder = Path(folder).expanduser()
    is_model = (folder / "config.json").is_file()
    if not is_model and not (folder / "adapter_config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json or adapter_config.json. Name a saved model or adapter.")
    repo_id, api = check_push(repo_id, private=private, token=token), HfApi(token=token)
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    files: dict[str, Path | bytes] = {
        name: folder / name for name in filter_repo_objects(names, ignore_patterns=NOT_UPLOADED)
    }
    if CARD_FILE in files:
        card = (folder / CARD_FILE).read_bytes()
        files[CARD_FILE] = card.replace(f"\n{CHECKPOINT_LINE}".encode(), f'\ncheckpoint = "{repo_id}"'.encode())
    with explaining_push(repo_id):
        address = api.create_repo(repo_id, private=private is not False, exist_ok=True)
        earlier = filter_repo_objects(api.list_repo_files(repo_id), allow_patterns=REPLACED_BY_A_MODEL)
        operations: list[CommitOperation] = [
            *(CommitOperationAdd(name, content) for name, content in files.items()),
            *(CommitOperationDelete(name) for name in earlier if is_model and name not in files),
        ]
        api.create_commit(repo_id, operations, commit_message="Upload with mm_models")
    return str(address)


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
    if private and is_public:
        raise InputError(f"{repo_id} exists and is public. Choose another name, or make it private in its settings.")
    return repo_id
