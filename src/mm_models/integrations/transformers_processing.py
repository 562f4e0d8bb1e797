"""transformers' processors and chat templates."""

from collections.abc import Container
from functools import lru_cache

from jinja2 import Template, TemplateSyntaxError, meta
from transformers.utils import chat_template_utils

from ..errors import InputError


def compile_template(source: str) -> Template:
    """The template in transformers' sandbox, with its filters and tags.

    The public `render_jinja_template` turns our message contents into plain strings and lists, and in some releases
    tracks answers in state that threads share.
    """
    try:
        return chat_template_utils._compile_jinja_template(source)
    except TemplateSyntaxError as error:
        raise InputError(f"The chat template has a mistake in line {error.lineno}: {error.message}") from error


@lru_cache(maxsize=64)
def template_variables(source: str) -> frozenset[str]:
    """The names that a template reads from its caller."""
    return frozenset(meta.find_undeclared_variables(compile_template(source).environment.parse(source)))


def is_from_pipeline(keywords: Container[str]) -> bool:
    """Whether `pipeline` made this call of `from_pretrained`."""
    return "_from_pipeline" in keywords
