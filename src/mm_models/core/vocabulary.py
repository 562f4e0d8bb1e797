"""Growing the vocabulary. In some families the embedding has more rows than the head, for tokens that are only read."""

from dataclasses import replace

from torch import nn

from ..checkpoints.pretrained import Pretrained
from ..errors import InputError
from ..integrations.transformers_models import resize_head


class Resizable(Pretrained):
    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.language_model.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.base_model.language_model.embed_tokens = value

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Module:
        """The head gets `new_num_tokens` rows. The embedding keeps its further ones, as the published layout needs."""
        if new_num_tokens is None and pad_to_multiple_of is None:
            return self.get_input_embeddings()
        if not isinstance(pad_to_multiple_of, int | None):
            raise InputError(f"pad_to_multiple_of must be a whole number, not {pad_to_multiple_of!r}.")
        decoder, before = self.base_model.language_model, self.config.get_text_config().vocab_size
        extra_rows = decoder.spec.embedding_rows - before
        size = new_num_tokens or before
        size += -size % (pad_to_multiple_of or 1)
        if extra_rows and self.config.original_vocab_size is None:
            self.config.original_vocab_size = before
        embedding = super().resize_token_embeddings(size + extra_rows, mean_resizing=mean_resizing)
        if extra_rows and self.get_output_embeddings() is not None and not self.config.tie_word_embeddings:
            resize_head(self, size)
        self.config.set_vocab_size(size)
        decoder.spec = replace(decoder.spec, embedding_rows=size + extra_rows)
        return embedding
