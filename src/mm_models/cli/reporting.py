"""The library's errors, warnings and log as the command prints them: plainly, and naming its flags."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pickle import UnpicklingError

from safetensors import SafetensorError

from ..errors import CheckpointError, InputError, printable

logger = logging.getLogger("mm_models")

# What a wrong name, file, option or installation raises. Anything else is our fault, and keeps its traceback.
MISTAKES = (InputError, OSError, ImportError, CheckpointError, SafetensorError, UnpicklingError)
# torch and tokenizers write files in native code, and report a full disk only in words.
FULL_DISK = re.compile(
    r"No space left|Disk quota exceeded|not enough space on the disk|inline_container.*unexpected pos"
)

# What CUDA, Apple's MPS and the CPU's allocator say, and transformers when weights fit nowhere.
NO_MEMORY = re.compile(
    r"(CUDA|CUDA error:|HIP|XPU|MPS backend) out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|can't allocate memory|not enough memory"
    r"|Some modules are dispatched on the CPU|provide an `offload_folder`"
)
# The parameters that save memory, and how to set each.
SAVINGS = dict.fromkeys(["batch_size", "max_batch_size", "count", "size", "longest_edge", "max_length"], "a smaller {}")
SAVINGS |= {"bits": "{} 8 or 4", "tensor_parallel": "{} on several GPUs"}

# The keywords whose parameters have another name. That of a repeated option is the singular.
PARAMETERS = {"guidance_scale": "guidance", "image_guidance_scale": "image_guidance"}
PARAMETERS |= {"num_images_per_prompt": "count", "num_inference_steps": "steps"}
# Only what stands in backticks is a keyword: `split`, `split="test"` or `columns={"image": "photo"}`.
KEYWORD = re.compile(
    r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")(?!\w)  # what a message quotes is the user's own text
    | (?<![^\s(])`(?P<name>\w+)(?:=(?:\{"(?P<key>[^"]*)":\ (?P<item>[^`}]*)\}|(?P<value>[^`]+)))?`
      (?=[.,:;?)]*(?:\s|$))  # but not within a path
    """,
    re.VERBOSE,
)


def with_flags(message: str, flags: Mapping[str, str]) -> str:
    """`flags` has the running command's flag for each of its parameters. Other keywords stay as they are."""

    def replacement(match: re.Match[str]) -> str:
        name = match["name"] or ""
        flag = flags.get(name) or flags.get(PARAMETERS.get(name, name.removesuffix("s")))
        if flag and match[0] == "`private=False`":
            return "--public"
        if flag is None or match["value"] in ("False", "None"):
            return match[0]
        if match["key"]:
            return f"{flag} {match['key']}=" + ("" if match["item"] == "None" else match["item"].strip("\"'"))
        return flag if match["value"] in (None, "True") else flag + " " + match["value"].strip("\"'")

    return KEYWORD.sub(replacement, printable(message))


def one_line(message: object, flags: Mapping[str, str]) -> str:
    return with_flags(" ".join(line.strip() for line in str(message).strip().split("\n")), flags)


def without_memory(error: BaseException, flags: Mapping[str, str]) -> str:
    """It names only the options that the running command has."""
    savings = [advice.format(flags[name]) for name, advice in SAVINGS.items() if name in flags]
    tried = re.search(r"tried to allocate:? ([\d.]+ \w+)", str(error), re.IGNORECASE)
    return (
        f"Out of memory{f' while asking for {tried[1]}' if tried else ''}. "
        f"Try {', '.join([*savings, 'closing other programs'])}, or a smaller model. "
        "`mm-models info MODEL` shows what fits."
    )


def explanation(error: Exception, flags: Mapping[str, str] | None = None) -> str | None:
    """What to tell the user, or None if the error is our own fault."""
    from huggingface_hub.utils import httpx

    for cause in causes(error):
        if not isinstance(cause, InputError) and FULL_DISK.search(str(cause)):
            return f"The disk seems full. Make room, or write elsewhere. ({cause})"
    if isinstance(error, MISTAKES):
        return str(error)
    for cause in causes(error):
        if isinstance(cause, MemoryError) or NO_MEMORY.search(str(cause)):
            return without_memory(cause, flags or {})
    if isinstance(error, httpx.TransportError):
        return f"A download or an upload was cut off. Run the command again. ({error!r})"
    if isinstance(error, RecursionError) and "while decoding a JSON" in str(error):
        return "A JSON file is nested too deeply to be read."
    return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__


class Printer(logging.Handler):
    def __init__(self, flags: Mapping[str, str]) -> None:
        super().__init__()
        self.flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        text = with_flags(self.format(record), self.flags)
        if record.levelno >= logging.WARNING:
            print(f"{record.levelname.title()}: {text}", file=sys.stderr)
        elif is_first_rank():  # a training run's figures are that command's output
            print(text, file=sys.stdout if record.name == "mm_models.training" else sys.stderr)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def printed_log(flags: Mapping[str, str]) -> Iterator[None]:
    logger.setLevel(logging.INFO)
    logger.addHandler(printer := Printer(flags))
    try:
        with redirect_stdout(sys.stdout if is_first_rank() else StringIO()):
            yield
    finally:
        logger.removeHandler(printer)


@contextmanager
def plain_warnings(flags: Mapping[str, str]) -> Iterator[None]:
    """Without the file and the line of code that Python would add."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; our refusal follows
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {one_line(message, flags)}", file=sys.stderr)
        yield
