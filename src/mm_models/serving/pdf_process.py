"""A client's PDF, rendered in a process of its own: a small file can keep PDFium busy for hours, or fill the memory."""

import os
import subprocess
import sys
import time
from io import BytesIO
from threading import Semaphore

from ..errors import InputError
from ..processing.pdf import open_pdf, rendered

MAX_PAGE_PIXELS = 3_000_000  # as many pages as a request may hold by default stay within its pixels
MAX_MEMORY = 2**30
REFUSED = 3  # the exit status with which the output is a message
PROCESSES = Semaphore(2)


def pdf_as_tiff(content: bytes, max_pages: int, deadline: float) -> bytes:
    """A page for each of the PDF's. `deadline` is by `time.monotonic`."""
    command = [sys.executable, "-P", "-m", __name__, str(max_pages)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # wherever this process found its packages
    try:
        with PROCESSES:
            seconds = deadline - time.monotonic()
            done = subprocess.run(command, input=content, capture_output=True, env=environment, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise InputError("The PDF took too long to render. Send fewer pages, or send them as pictures.") from None
    if done.returncode == REFUSED:
        raise InputError(f"Cannot read the PDF: {done.stdout.decode().rstrip('.')}.")
    if done.returncode:
        raise InputError(f"Cannot read the PDF: it is damaged, or needs more than {MAX_MEMORY // 2**20} MiB.")
    return done.stdout


def render(content: bytes, max_pages: int) -> bytes:
    with open_pdf(content) as document:
        if len(document) > max_pages:
            raise InputError(f"it has {len(document)} pages, but the request has room for {max_pages}")
        first, *others = (rendered(page, MAX_PAGE_PIXELS) for page in document)
    first.save(file := BytesIO(), "TIFF", save_all=True, append_images=others, compression="tiff_lzw")
    return file.getvalue()


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    try:
        sys.stdout.buffer.write(render(sys.stdin.buffer.read(), int(sys.argv[1])))
    except InputError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(REFUSED)
