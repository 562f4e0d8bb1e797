"""Reading a prompt a piece at a time, so that other requests can decode in between."""

from typing import Any

from torch import Tensor

from ..core.causal_lm import MultimodalForCausalLM
from ..generation.reuse import ReuseCache
from ..processing.image_batch import EncodedImage, PreparedImage
from ..processing.pieces import PlacedImage
from ..processing.processor import MultimodalProcessor
from .request import Request

# Tokens at a time. A picture is never cut, so it can make a piece longer.
CPU_PIECE, ACCELERATOR_PIECE = 256, 1024


class Prefill:
    def __init__(
        self, model: MultimodalForCausalLM, processor: MultimodalProcessor[Any], reuse: ReuseCache, request: Request
    ) -> None:
        self.model, self.processor, self.reuse, self.request = model, processor, reuse, request
        self.cache = reuse.resume(request.prompt)
        request.cached_tokens = self.cache.get_seq_length()

    def advance(self) -> Tensor | None:
        """Read the next piece. After the last one, returns the logits (1, classes) of the answer's first token."""
        prompt, start = self.request.prompt, self.cache.get_seq_length()
        stop = min(start + (CPU_PIECE if self.model.device.type == "cpu" else ACCELERATOR_PIECE), len(prompt.ids))
        stop = next((placed.stop for placed in prompt.images if placed.start < stop < placed.stop), stop)
        keyed = zip(prompt.images, prompt.image_keys, strict=True)
        images = [self.encoded(placed, key) for placed, key in keyed if start <= placed.start < stop]
        ids = self.request.sequence[:, start:stop]
        output = self.model.model(ids, cache=self.cache, encoded_images=images, prompt_checked=True, return_dict=True)
        if stop < len(prompt.ids):
            return None
        self.reuse.keep_cache(prompt.keys(), self.cache)
        return self.model.text_logits(output.last_hidden_state[:, -1])

    def encoded(self, placed: PlacedImage, key: int) -> EncodedImage:
        if (features := self.reuse.features(key)) is None:
            pixels = self.processor.image_pixels(placed.image, placed.geometry).to(self.model.device)
            features = self.model.model.encode([PreparedImage(0, pixels, placed.geometry)])[0].features
            self.reuse.keep_features(key, features)
        return EncodedImage(0, features, placed.geometry)
