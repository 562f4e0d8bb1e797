"""transformers' `get_image_features`, for the base model and the full one."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..errors import InputError
from ..processing.image_batch import ImageGeometry, PreparedImage, Purpose, unpack_images


class ImageFeaturesMixin:
    base_model: Any

    def get_image_features(
        self,
        pixel_values: Tensor,
        image_sizes: Tensor | None = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_dict: bool | None = None,
    ) -> BaseModelOutputWithPooling | tuple[Any, ...]:
        """The pictures to look at, as the language model receives them.

        Args:
            pixel_values: From the processor.
            image_sizes: From the processor. Without it, SmolVLM takes each row for one picture.
            input_ids: Features do not depend on the text. This and `attention_mask` let a call pass all inputs.
            attention_mask: See `input_ids`.
            return_dict: False gives a tuple.

        Returns:
            `pooler_output` has (tokens, width) for each picture: as one tensor where all have one size, else as a
            list. `last_hidden_state` is the vision tower's (views, patches, channels) in SmolVLM and Janus-Pro.
        """
        model = self.base_model
        pixel_values = pixel_values.to(model.device)
        if image_sizes is None and not model.needs_image_sizes:
            prepared = images_of_views(pixel_values, model.has_one_image_size)
        else:
            prepared = unpack_images(pixel_values, image_sizes)
        if not (images := model.encode([image for image in prepared if image.geometry.purpose == Purpose.LOOK])):
            raise InputError("`pixel_values` holds no picture to look at.")
        features = model.connect(images)
        output = BaseModelOutputWithPooling(
            last_hidden_state=model.patch_states(images),
            pooler_output=torch.stack(features) if model.has_one_image_size else features,
        )
        return output if model.option("return_dict", return_dict) else output.to_tuple()


def images_of_views(pixel_values: Tensor, each_alone: bool) -> list[PreparedImage]:
    """Without `image_sizes`, as transformers passes pixels: a picture is a row, or else one view. Zeros are padding."""
    if pixel_values.ndim not in (4, 5):
        raise InputError(f"pixel_values must be (batch, views, 3, height, width), not {tuple(pixel_values.shape)}.")
    height, width = pixel_values.shape[-2:]
    rows = pixel_values.reshape(-1, 1, 3, height, width) if each_alone or pixel_values.ndim == 4 else pixel_values
    pictures = [views[views.flatten(1).any(1)] for views in rows]
    return [
        PreparedImage(row, views, ImageGeometry(len(views), height, width))
        for row, views in enumerate(pictures)
        if len(views)
    ]
