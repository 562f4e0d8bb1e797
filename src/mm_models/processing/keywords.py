"""The keywords that programs written for transformers' processors pass, sorted into ours."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ..errors import InputError
from .batching import BatchOptions
from .settings import ALWAYS_DONE

GROUPS = ("processor_kwargs", "common_kwargs", "text_kwargs", "images_kwargs", "videos_kwargs", "audio_kwargs")
# These can change nothing here, whatever their value.
WITHOUT_EFFECT = ("load_audio_from_video", "sampling_rate", "fps", "num_frames", "do_sample_frames", "verbose")
# These are accepted when they ask for what we do anyway.
FIXED = {
    **dict.fromkeys((*ALWAYS_DONE, "do_convert_rgb", "do_pad", "return_attention_mask"), True),
    **dict.fromkeys(("return_token_type_ids", "return_mm_token_type_ids", "return_offsets_mapping"), False),
}
OTHER_MEDIA = ("videos", "audio")


def flattened(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords with those of `text_kwargs` and the other groups among them."""
    flat = {key: value for key, value in keywords.items() if key not in GROUPS}
    for group in GROUPS:
        for key, value in flattened(keywords[group]).items() if keywords.get(group) else ():
            if flat.setdefault(key, value) is not value and flat[key] != value:
                raise InputError(f"{key} is given twice: as {flat[key]!r}, and in {group} as {value!r}.")
    return flat


def without_harmless(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for key in OTHER_MEDIA:
        if not is_empty(keywords.get(key)):
            raise InputError(f"{key} cannot be read: these models take text and pictures. Pass frames as pictures.")
    for key, value in FIXED.items():
        if keywords.get(key) not in (None, value):
            raise InputError(f"{key}={keywords[key]!r} is not supported. Leave it out.")
    return {key: value for key, value in keywords.items() if key not in (*WITHOUT_EFFECT, *FIXED, *OTHER_MEDIA)}


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and all(map(is_empty, value)))


def pop_batch_options(keywords: dict[str, Any]) -> BatchOptions:
    names = [field.name for field in fields(BatchOptions) if field.name in keywords]
    return BatchOptions(**{name: keywords.pop(name) for name in names})
