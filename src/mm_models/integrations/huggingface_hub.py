"""huggingface_hub: its refusals, as one line that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import ResolvedRevision, errors
from huggingface_hub.utils import httpx  # releases depend on different packages of this name

# ConnectionError is what offline mode raises.
NO_CONNECTION = (httpx.TransportError, ConnectionError, errors.LocalEntryNotFoundError)
TROUBLE = (errors.HfHubHTTPError, *NO_CONNECTION)
UNREACHABLE = "the Hub cannot be reached. Check the network and HF_HUB_OFFLINE."
LOG_IN = "Create a token with write access at https://huggingface.co/settings/tokens, and run `hf auth login`."
REFUSALS = {401: "you are not logged in, or the Hub does not accept your token", 403: "your token may not write there"}


def revision_for(name: str, revision: Any) -> str | None:
    """Newer releases of transformers pass a revision that they have resolved, though perhaps for another repository."""
    if not isinstance(revision, ResolvedRevision):
        return revision
    return revision.resolved if getattr(revision, "_repo_id", None) in (None, name) else revision.initial


def trouble_in(error: BaseException) -> str:
    """The end of a sentence."""
    for cause in (error, error.__cause__):
        if isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            advice = "Run `hf auth login`." if status in (401, 403) else "Try again later."
            return f"the Hub answers {status} ({cause.response.reason_phrase}). {advice}"
    return UNREACHABLE


@contextmanager
def explaining_download(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise OSError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise OSError(
            f"{name} is neither a folder nor a Hub repository that you can see. "
            "Check the spelling and, if the repository is private, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise OSError(f"{name} has no such `revision`. Name one of its branches, tags or commits.") from error
    except TROUBLE as error:
        raise OSError(f"{name} is neither a folder nor downloaded in full, and {trouble_in(error)}") from error


@contextmanager
def explaining_push(repo_id: str) -> Iterator[None]:
    try:
        yield
    except errors.LocalTokenNotFoundError as error:
        raise PermissionError(f"Cannot push to {repo_id}: you are not logged in. {LOG_IN}") from error
    except NO_CONNECTION as error:
        raise ConnectionError(f"Cannot push to {repo_id}: {UNREACHABLE}") from error
    except errors.HfHubHTTPError as error:
        if reason := REFUSALS.get(error.response.status_code):
            raise PermissionError(f"Cannot push to {repo_id}: {reason}. {LOG_IN}") from error
        raise
