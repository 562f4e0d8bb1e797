"""What to do when the Hub refuses a push."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError

from .source import NO_CONNECTION

LOG_IN = "Create a token with write access at https://huggingface.co/settings/tokens, and run `hf auth login`."
REFUSALS = {401: "you are not logged in, or the Hub does not accept your token", 403: "your token may not write there"}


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
