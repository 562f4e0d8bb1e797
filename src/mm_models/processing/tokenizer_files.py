"""A checkpoint's tokenizer and chat template, from whichever of transformers' files hold them."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from ..checkpoints.source import Source

# In the order in which transformers gives ids to those that the vocabulary lacks.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
LISTS = ("additional_special_tokens", "extra_special_tokens")
NAMED_TEMPLATES = "additional_chat_templates"
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(source: Source) -> PreTrainedTokenizerFast:
    """tokenizer.json and the listed tokens. The classes that checkpoints name rebuild it, and some lose spaces."""
    config = read_tokenizer_config(source)
    options = {
        "tokenizer_file": str(source.required_path("tokenizer.json")),
        "added_tokens_decoder": dict(enumerate(listed_tokens(config))),  # only their order counts
        "chat_template": read_chat_template(source),
        "padding_side": "left",
        "truncation_side": config.get("truncation_side", "right"),
        "model_max_length": config.get("model_max_length"),
        "clean_up_tokenization_spaces": False,
        **{role: as_token(token).content for role, token in named_tokens(config).items()},
    }
    with naming_a_broken_file(source):
        tokenizer = PreTrainedTokenizerFast(**options)
    # Given a name earlier, transformers would ask the Hub whether a large vocabulary is Mistral's.
    tokenizer.name_or_path = source.name
    return tokenizer


def save_tokenizer(tokenizer: PreTrainedTokenizerFast, chat_template: str | dict[str, str], folder: Path) -> list[str]:
    with_template = copy.copy(tokenizer)  # other threads may be using it
    with_template.chat_template = chat_template
    (folder / "chat_template.json").unlink(missing_ok=True)  # an older save's, which some runtimes would prefer
    return [file for file in with_template.save_pretrained(folder) if Path(file).exists()]


def read_token_ids(source: Source, names: Iterable[str]) -> dict[str, int]:
    """The ids that `read_tokenizer` gives to those of these tokens that it has."""
    if (file := source.path("tokenizer.json")) is None:
        return {}
    with naming_a_broken_file(source):
        backend = Tokenizer.from_file(str(file))
    backend.add_tokens(listed_tokens(read_tokenizer_config(source)))
    return {name: token_id for name in names if (token_id := backend.token_to_id(name)) is not None}


@contextmanager
def naming_a_broken_file(source: Source) -> Iterator[None]:
    try:
        yield
    except Exception:  # all that `tokenizers` raises, and without the file's name
        source.json("tokenizer.json")
        raise


def read_tokenizer_config(source: Source) -> dict[str, Any]:
    """As in transformers, the two older files count only where tokenizer_config.json does not list the tokens."""
    config = source.json("tokenizer_config.json")
    if "added_tokens_decoder" in config:
        return config
    added = {token_id: {"content": name} for name, token_id in source.json("added_tokens.json").items()}
    named = {key: value for key, value in source.json("special_tokens_map.json").items() if value}
    return config | named | {"added_words": added}


def named_tokens(config: dict[str, Any]) -> dict[str, Any]:
    extra = config.get("extra_special_tokens")
    keys = dict.fromkeys(ROLES) | config | (extra if isinstance(extra, dict) else {})
    return {key: value for key, value in keys.items() if key.endswith("_token") and isinstance(value, str | dict)}


def listed_tokens(config: dict[str, Any]) -> list[AddedToken]:
    """The tokens that the files name beside tokenizer.json, in the order of their ids."""
    lists = [token for key in LISTS if isinstance(config.get(key), list) for token in config[key]]
    special = [as_token(token, special=True) for token in (*named_tokens(config).values(), *lists)]
    special_names = {token.content for token in special}
    numbered = config.get("added_tokens_decoder") or config.get("added_words", {})
    tokens = {}
    for _, entry in sorted(numbered.items(), key=lambda item: int(item[0])):
        tokens[entry["content"]] = as_token(entry, special=entry["content"] in special_names)
    return [*tokens.values(), *(token for token in special if token.content not in tokens)]


def as_token(entry: str | dict[str, Any], special: bool = False) -> AddedToken:
    fields: dict[str, Any] = {"content": entry} if isinstance(entry, str) else entry
    flags = {flag: fields[flag] for flag in TOKEN_FLAGS if flag in fields}
    return AddedToken(fields["content"], **flags | ({"special": True} if special else {}))


def read_chat_template(source: Source) -> str | dict[str, str] | None:
    """One template, or several by name."""
    if file := source.path("chat_template.jinja"):
        paths = {"default": file}
        for name in source.files_in(NAMED_TEMPLATES):
            if name.endswith(".jinja"):
                paths[name.removesuffix(".jinja")] = source.required_path(f"{NAMED_TEMPLATES}/{name}")
        templates = {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
        return templates if len(templates) > 1 else templates["default"]
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if template := source.json(name).get("chat_template"):
            return {entry["name"]: entry["template"] for entry in template} if isinstance(template, list) else template
    return None
