"""SmolVLM: SigLIP reads square tiles, neighbouring patches merge, and the result replaces the placeholders."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor, nn

from ..core.causal_lm import MultimodalForCausalLM
from ..core.model import MultimodalModel
from ..core.workload import Workload
from ..layers.decoder import Decoder
from ..layers.vit import SiglipTower
from ..processing.image_batch import EncodedImage, ImageGeometry, PreparedImage
from .configuration import LAYOUT, MMSmolVLMConfig


class MMSmolVLMModel(MultimodalModel):
    config_class = MMSmolVLMConfig
    layout = LAYOUT
    has_independent_views = True
    needs_image_sizes = False

    def __init__(self, config: MMSmolVLMConfig) -> None:
        super().__init__(config)
        config.text_config.refuse_unless(model_type="llama")
        self.language_model = Decoder(config.text_config.decoder_spec())
        self.vision_model = SiglipTower(config.vision_config.vit_spec())
        merged_width = config.vision_config.hidden_size * config.scale_factor**2
        self.connector = nn.Linear(merged_width, config.text_config.hidden_size, bias=False)
        self.post_init()

    @property
    def workload(self) -> Workload:
        patches = 13 * self.vision_model.spec.grid_side**2  # 4 x 3 tiles and the overview
        return Workload(patches, patches // self.config.scale_factor**2)

    def image_token_count(self, geometry: ImageGeometry) -> int:
        stride = self.vision_model.spec.patch_size * self.config.scale_factor
        return geometry.views * (geometry.height // stride) * (geometry.width // stride)

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        scale = self.config.scale_factor
        rows = images[0].geometry.height // (self.vision_model.spec.patch_size * scale)
        return [
            rearrange(tiles, "tile (y dy x dx) c -> (tile y x) (dy dx c)", y=rows, dy=scale, dx=scale)
            for tiles in self.vision_model([image.pixels for image in images], self.backend)
        ]

    def patch_states(self, images: Sequence[EncodedImage]) -> Tensor:
        scale = self.config.scale_factor
        side = self.vision_model.spec.grid_side // scale
        merged = torch.cat([image.features for image in images])
        return rearrange(merged, "(tile y x) (dy dx c) -> tile (y dy x dx) c", y=side, x=side, dy=scale, dx=scale)


class MMSmolVLMForCausalLM(MultimodalForCausalLM):
    config_class = MMSmolVLMConfig
    base_class = MMSmolVLMModel
