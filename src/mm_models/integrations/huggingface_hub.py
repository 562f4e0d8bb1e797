"""huggingface_hub: its refusals, as one line that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    LocalTokenNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import httpx  # releases depend on different packages of this name

# ConnectionError is what offline mode raises.
NO_CONNECTION = (httpx.TransportError, ConnectionError, LocalEntryNotFoundError)
LOG_IN = "Create a token with write access at https://huggingface.co/settings/tokens, and run `hf auth login`."
REFUSALS = {401: "you are not logged in, or the Hub does not accept your token", 403: "your token may not write there"}


@contextmanager
def explaining_download(name: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise OSError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        ) from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise OSError(
            f"{name} is neither a folder nor a Hub repository that you can see. "
            "Check the spelling and, if the repository is private, run `hf auth login`."
        ) from error
    except NO_CONNECTION as error:
        raise out_of_reach(name) from error


def out_of_reach(name: str) -> OSError:
    return OSError(
        f"{name} is neither a folder nor downloaded in full, and the Hub cannot be reached. "
        "Check the spelling, the network and HF_HUB_OFFLINE."
    )


@contextmanager
def explaining_push(repo_id: str) -> Iterator[None]:
    try:
        yield
    except LocalTokenNotFoundError as error:
        raise PermissionError(f"Cannot push to {repo_id}: you are not logged in. {LOG_IN}") from error
    except NO_CONNECTION as error:
        raise ConnectionError(
            f"Cannot push to {repo_id}: the Hub cannot be reached. Check the network and HF_HUB_OFFLINE, and try again."
        ) from error
    except HfHubHTTPError as error:
        if reason := REFUSALS.get(error.response.status_code):
            raise PermissionError(f"Cannot push to {repo_id}: {reason}. {LOG_IN}") from error
        raise
