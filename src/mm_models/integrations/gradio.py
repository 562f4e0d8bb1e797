"""A folder of uploads and results for one Gradio app. Gradio itself has only a variable for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from gradio import Blocks, blocks, processing_utils, routes, utils
from gradio.context import LocalContext

usual_folder = utils.get_upload_folder


@contextmanager
def with_own_folder(page: Blocks, folder: Path) -> Iterator[None]:
    """Fill and mount the page within this. Other apps in the process keep Gradio's usual folder."""
    page.own_folder = str(folder)
    for module in (blocks, processing_utils, routes, utils):
        module.get_upload_folder = current_folder
    token = LocalContext.blocks.set(page)
    try:
        with patch.object(routes, "DEFAULT_TEMP_DIR", str(folder)):
            yield
    finally:
        LocalContext.blocks.reset(token)


def current_folder() -> str:
    """Gradio asks again during an event, when it checks a file or makes a component anew."""
    return getattr(LocalContext.blocks.get(None), "own_folder", None) or usual_folder()
