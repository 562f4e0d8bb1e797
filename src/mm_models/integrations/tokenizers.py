"""The `tokenizers` library: reading text in which special tokens are only characters, from many threads.

transformers' `split_special_tokens` sets a flag on the tokenizer that all threads share, as do truncation and padding.
So we read texts with a second tokenizer that knows no special tokens and that nobody changes.
"""

from collections import defaultdict
from functools import cached_property
from os.path import commonprefix
from weakref import WeakKeyDictionary

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast


class Vocabulary:
    """A tokenizer as it was at one moment."""

    def __init__(self, backend: Tokenizer, added: dict[int, AddedToken]) -> None:
        self.backend = backend
        self.state = state_of(backend, added)
        self.plain = Tokenizer(backend.model)  # shares the model, so this costs next to nothing
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(backend, stage) is not None:
                setattr(self.plain, stage, getattr(backend, stage))
        words = {token_id: token for token_id, token in added.items() if not token.special}
        self.plain.add_tokens(list(words.values()))
        self.true_ids = {self.plain.token_to_id(token.content): token_id for token_id, token in words.items()}
        # Grouped by how they start, so that thousands of them can be ruled out with a few searches.
        groups = defaultdict(list)
        for token in added.values():
            if token.special:
                groups[token.content[:2]].append(token.content)
        self.special = {commonprefix(names): names for names in groups.values()}  # noqa: RUF071 (these are no paths)

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerFast) -> "Vocabulary":
        """Made anew whenever tokens have been added."""
        backend = tokenizer.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        known = KNOWN.get(tokenizer)
        if known is None or known.state != state_of(backend, added):
            known = KNOWN[tokenizer] = cls(backend, added)
        return known

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, none of them a special token's, and the characters that each covers."""
        encoded = self.plain.encode(text, add_special_tokens=False)
        return [self.true_ids.get(token_id, token_id) for token_id in encoded.ids], encoded.offsets

    def token_id(self, name: str) -> int | None:
        return self.backend.token_to_id(name)

    def spelled_in(self, text: str) -> list[str]:
        """The special tokens whose names occur in the text."""
        return [name for start, names in self.special.items() if start in text for name in names if name in text]

    def spelled_in_any_case(self, text: str) -> list[str]:
        text = text.lower()
        groups = (names for start, names in self.special.items() if start.lower() in text)
        return [name for names in groups for name in names if name.lower() in text]

    def ends_unfinished(self, text: str) -> bool:
        """Whether more characters could complete a special token's name."""
        return any(text[-length:] in beginnings for length, beginnings in self.beginnings.items())

    @cached_property
    def beginnings(self) -> dict[int, set[str]]:
        """How the special tokens' names begin, by length."""
        names = [name for group in self.special.values() for name in group]
        lengths = range(1, max(map(len, names), default=0))
        return {length: {name[:length] for name in names if len(name) > length} for length in lengths}


KNOWN: WeakKeyDictionary[PreTrainedTokenizerFast, Vocabulary] = WeakKeyDictionary()


def state_of(backend: Tokenizer, added: dict[int, AddedToken]) -> tuple[int, int, int]:
    return id(backend), len(added), sum(token.special for token in added.values())


def opening_tokens(tokenizer: PreTrainedTokenizerFast) -> list[str]:
    """What the tokenizer puts before every text when it is asked to add special tokens."""
    backend = tokenizer.backend_tokenizer
    if backend.post_processor is None:
        return []
    word = Vocabulary.of(tokenizer).plain.encode("a", add_special_tokens=False)
    whole = backend.post_processor.process(word)
    return whole.tokens[: whole.special_tokens_mask.index(0)]


def is_special(tokenizer: PreTrainedTokenizerFast, token_id: int) -> bool:
    """Unlike the list of added tokens, this takes no time."""
    return tokenizer.backend_tokenizer.decode([token_id], skip_special_tokens=True) == ""
