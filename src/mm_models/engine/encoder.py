"""Pictures through the vision tower, several requests' at once, and the encoder cache."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.model import MultimodalModel
from .sequence import ImageSpan

Key = tuple[str | None, bytes]  # the adapter, if it changes the tower, and the picture


class ImageEncoder:
    """Each call takes about `max_pixels`, so that a large picture does not hold up the requests that are decoding."""

    def __init__(self, model: MultimodalModel, max_pixels: int, max_cached_bytes: int) -> None:
        self.model, self.max_pixels, self.max_cached_bytes = model, max_pixels, max_cached_bytes
        self.cache: OrderedDict[Key, Tensor] = OrderedDict()  # the least recently used first
        self.cached_bytes = 0
        self.begun: dict[Key, tuple[int, list[Tensor]]] = {}  # how many views the last call did, and their features

    def encode(self, images: Sequence[ImageSpan], adapter: str | None) -> None:
        """Gives `features` to those that are known, and to the first of the others."""
        known = {key: self.cache[key] for image in images if (key := (adapter, image.key)) in self.cache}
        for key in known:
            self.cache.move_to_end(key)
        missing = {(adapter, image.key): image.source for image in images if (adapter, image.key) not in known}
        begun = self.begun
        views: dict[Key, slice] = {}
        room = self.max_pixels
        for key in sorted(missing, key=lambda key: key not in begun):
            geometry, first = missing[key].geometry, begun[key][0] if key in begun else 0
            count = geometry.views - first
            if self.model.has_independent_views:
                count = min(count, max(room // (geometry.height * geometry.width), 1))
            room -= count * geometry.height * geometry.width
            if views and room < 0:
                break
            views[key] = slice(first, first + count)

        if views:
            self.begun = {}
            prepared = [missing[key].prepared(own, self.model.device) for key, own in views.items()]
            for (key, own), features in zip(views.items(), self.model.compute_image_features(prepared), strict=True):
                parts = [*begun.get(key, (0, []))[1], features]
                if own.stop < missing[key].geometry.views:
                    self.begun[key] = own.stop, parts
                else:
                    known[key] = torch.cat(parts)  # a copy, which does not keep the whole batch's features alive
                    self.keep(key, known[key])
        for image in images:
            image.features = known.get((adapter, image.key))

    def keep(self, key: Key, features: Tensor) -> None:
        if features.nbytes <= self.max_cached_bytes:
            self.cache[key] = features
            self.cached_bytes += features.nbytes
        while self.cached_bytes > self.max_cached_bytes:
            self.cached_bytes -= self.cache.popitem(last=False)[1].nbytes
