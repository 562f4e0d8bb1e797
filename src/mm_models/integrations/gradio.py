"""Gradio's folder of uploads and results, which its documented names do not reach."""

from pathlib import Path

from gradio.processing_utils import save_bytes_to_cache
from gradio.utils import get_upload_folder


def upload_folder() -> Path:
    return Path(get_upload_folder()).resolve()


def cached_file(content: bytes, name: str) -> str:
    """The path of a file that a page can show, and that Gradio deletes in time."""
    return save_bytes_to_cache(content, name, get_upload_folder())
