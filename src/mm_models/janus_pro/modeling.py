"""Janus-Pro: pictures to understand pass through SigLIP; pictures to draw are codes with their own table and head."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig

from ..checkpoints.layout import CheckpointLayout
from ..core.causal_lm import divisor
from ..core.model import Embedded, ImageTargets, MultimodalModel, Tokens
from ..core.workload import Workload
from ..errors import InputError, cannot_edit
from ..generation.drawing import (
    DrawingForCausalLM,
    DrawingOutput,
    DrawingSteps,
    check_options,
    grid_shape,
    stepwise,
    warn_untrained,
)
from ..generation.guided import Branch, CodeHead, GuidedCodes
from ..generation.sampling import GeneratorChoice, Sampler, row_generators
from ..layers.autoencoder import CodeAutoencoder
from ..layers.decoder import Decoder
from ..layers.loss import IGNORED, next_token_pairs, summed_cross_entropy
from ..layers.mlp import MLP
from ..layers.step import Step
from ..layers.vit import SiglipTower
from ..processing.batching import end_with
from ..processing.image_batch import (
    EncodedImage,
    ImageGeometry,
    PreparedImage,
    Purpose,
    encode_by_purpose,
    fill_slots,
    of_purpose,
    slots_of,
)
from .configuration import (
    CONVERTED_LAYOUT,
    JanusConfigBase,
    JanusSpec,
    MMJanusProConfig,
    original_layout,
    unused_tensors,
)

# What transformers' `generate(generation_mode="image")` takes, with the authors' values.
PORT_OPTIONS: dict[str, Any] = {
    "guidance_scale": 5.0,
    "num_return_sequences": 1,
    "do_sample": True,
    "temperature": 1.0,
    "top_p": None,
    "top_k": None,
}


class Aligner(nn.Module):
    def __init__(self, input_width: int, width: int, depth: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(input_width, width)
        self.hidden_layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 1))

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.fc1(features)
        for layer in self.hidden_layers:
            hidden = layer(F.gelu(hidden))
        return hidden


class CodeInterface(nn.Module):
    """The decoder's way in and out for image codes."""

    def __init__(self, spec: JanusSpec, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(*spec.embedding_shape)
        self.aligner = Aligner(spec.embedding_shape[1], width, spec.code_aligner_depth)
        self.head = MLP(width, spec.head_width, "gelu", spec.head_codes)

    def forward(self, codes: Tensor) -> Tensor:
        return self.aligner(self.embedding(codes))


class MMJanusProModel(MultimodalModel):
    config_class = JanusConfigBase
    has_one_image_size = True
    needs_image_sizes = False

    def __init__(self, config: JanusConfigBase) -> None:
        super().__init__(config)
        self.spec = config.spec()
        decoder = config.get_text_config().decoder_spec()
        self.language_model = Decoder(decoder)
        self.vision_model = SiglipTower(self.spec.vit)
        self.connector = Aligner(self.spec.vit.width, decoder.width, self.spec.aligner_depth)
        self.generation = CodeInterface(self.spec, decoder.width)
        self.autoencoder = CodeAutoencoder(
            self.spec.conv, self.spec.codes, self.spec.code_width, unit_length=True, has_decoder=True
        )
        if isinstance(config, MMJanusProConfig):
            self.unused = unused_tensors(self.spec)
        self.post_init()

    @property
    def layout(self) -> CheckpointLayout:
        return original_layout(self.spec) if isinstance(self.config, MMJanusProConfig) else CONVERTED_LAYOUT

    @property
    def workload(self) -> Workload:
        grid = self.spec.vit.grid_side
        return Workload(grid**2, grid**2, grid * self.spec.conv.stride, drawing_keys=2 * grid**2)

    def image_token_count(self, geometry: ImageGeometry) -> int:
        stride = self.spec.vit.patch_size if geometry.purpose == Purpose.LOOK else self.spec.conv.stride
        return (geometry.height // stride) * (geometry.width // stride)

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        def patches(seen: Sequence[PreparedImage]) -> list[Tensor]:
            return [views[0] for views in self.vision_model([image.pixels for image in seen], self.backend)]

        def codes(targets: Sequence[PreparedImage]) -> list[Tensor]:
            return [self.autoencoder.encode(image.pixels).flatten() for image in targets]

        return encode_by_purpose(images, {Purpose.LOOK: patches, Purpose.TARGET: codes})

    def patch_states(self, images: Sequence[EncodedImage]) -> Tensor:
        return torch.stack([image.features for image in images])

    def embed(self, tokens: Tokens, images: Sequence[EncodedImage], step: Step) -> Embedded:
        embeds = tokens.embeds
        targets = None
        if seen := of_purpose(images, Purpose.LOOK):
            embeds = fill_slots(embeds, slots_of(tokens.image_index, images, Purpose.LOOK), self.connect(seen))
        if answers := of_purpose(images, Purpose.TARGET):
            codes = torch.cat([image.features for image in answers])  # (tokens of all picture answers,)
            targets = ImageTargets(slots_of(tokens.image_index, images, Purpose.TARGET), codes)
            embeds = fill_slots(embeds, targets.slots, [self.generation(codes)])
        return Embedded(embeds, step, targets)


class MMJanusProForCausalLM(DrawingForCausalLM):
    config_class = JanusConfigBase
    base_class = MMJanusProModel
    model: MMJanusProModel
    max_guidance_branches = 2

    def generation_settings(self, published: dict[str, Any]) -> dict[str, Any]:
        # The converted checkpoints' guidance_scale is meant for pictures, but transformers would apply it to text.
        return super().generation_settings(published) | {"guidance_scale": None}

    def loss(self, hidden: Tensor, labels: Tensor, targets: ImageTargets | None, items: int | Tensor | None) -> Tensor:
        """One mean over words and codes, each predicted by its own head."""
        if targets is None:
            return super().loss(hidden, labels, targets, items)
        slots, values = (tensor.to(labels.device) for tensor in targets)
        words, word_count = self.text_loss(hidden, labels.masked_fill(slots, IGNORED))
        code_labels = torch.full_like(labels, IGNORED).masked_scatter(slots, values)
        states, wanted = next_token_pairs(hidden, code_labels.masked_fill(labels == IGNORED, IGNORED))
        codes = summed_cross_entropy(self.model.generation.head, states, wanted, self.model.spec.head_codes)
        return (words + codes.to(words.device)) / divisor(items, word_count + len(wanted), words)

    def check_size(self, height: int, width: int) -> None:
        grid_shape(height, width, self.model.spec.conv.stride)

    def picture_tokens(self, height: int | None = None, width: int | None = None) -> int:
        spec = self.model.spec
        return math.prod(spec.vit.grid_side if side is None else side // spec.conv.stride for side in (height, width))

    @stepwise
    def generate_images(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        *,
        guidance_scale: float = 5.0,
        num_images_per_prompt: int = 1,
        generator: GeneratorChoice = None,
        height: int | None = None,
        width: int | None = None,
        do_sample: bool = True,
        temperature: float = 1.0,
        top_p: float | None = None,
        top_k: int | None = None,
        progress_bar: bool = False,
    ) -> DrawingSteps:
        """Draw each prompt of `apply_chat_template(..., generation_mode="image")`."""
        if pixel_values is not None:
            raise cannot_edit("Janus-Pro")
        check_options({"num_images_per_prompt": num_images_per_prompt}, {"guidance_scale": guidance_scale})
        trained = self.model.spec.vit.grid_side * self.model.spec.conv.stride
        height, width = (trained if side is None else side for side in (height, width))
        grid = grid_shape(height, width, self.model.spec.conv.stride)
        if (height, width) != (trained, trained):
            warn_untrained(height, width, f"{trained}x{trained}")
        generators = row_generators(generator, len(input_ids) * num_images_per_prompt)
        sampler = Sampler(generators, do_sample, temperature, top_p, top_k)
        count = math.prod(grid)
        codes = yield self.guided_codes(input_ids, attention_mask, count, guidance_scale, sampler, progress_bar)
        tokens = codes.unflatten(1, grid)
        return DrawingOutput(self.decode_images(tokens), tokens=tokens)

    def guided_codes(
        self, ids: Tensor, mask: Tensor | None, count: int, guidance_scale: float, sampler: Sampler, progress: bool
    ) -> GuidedCodes:
        ids, mask = end_with(*self.drawing_prompt(ids, mask), self.config.token_id("boi_token_id"))
        self.check_room(mask, count)
        # The unconditional prompt keeps its first and last token. The pads between are attended to like any token.
        place = mask.cumsum(1)
        blank = ids.masked_fill((place > 1) & (place < place[:, -1:]), self.config.token_id("pad_token_id"))
        branches = [Branch(guidance_scale, ids, mask), Branch(1 - guidance_scale, blank, mask)]
        return GuidedCodes(self, branches, count, sampler, progress)

    def code_head(self) -> CodeHead:
        head = self.model.generation.head
        return CodeHead(self.model.generation, lambda hidden: head.activation(head.fc1(hidden)), head.fc2)

    def generate_image_tokens(
        self, input_ids: Tensor, generation_config: GenerationConfig | None, **keywords: Any
    ) -> Tensor:
        """transformers' way to draw: codes (pictures, tokens) for `decode_image_tokens`."""
        if keywords.pop("pixel_values", None) is not None:
            raise cannot_edit("Janus-Pro")
        mask = keywords.pop("attention_mask", None)
        # Pipelines pass a length, which a picture cannot follow.
        given = {name: value for name, value in keywords.items() if name not in ("max_new_tokens", "use_cache")}
        options = dict(PORT_OPTIONS)
        if unknown := given.keys() - options.keys():
            raise InputError(f"generation_mode='image' does not take {min(unknown)}. See model.generate_images.")
        configured = generation_config.to_diff_dict() if generation_config else {}
        options |= {
            name: value for name, value in (configured | given).items() if name in options and value is not None
        }
        count, scale = options.pop("num_return_sequences"), options.pop("guidance_scale")
        check_options({"num_images_per_prompt": count}, {"guidance_scale": scale})
        sampler = Sampler(row_generators(None, len(input_ids) * count), **options)
        return self.guided_codes(input_ids, mask, self.model.spec.vit.grid_side**2, scale, sampler, False).run()

    def decode_image_tokens(self, image_tokens: Tensor) -> Tensor:
        """Codes (pictures, tokens) to pixels (pictures, height, width, 3), roughly in -1..1."""
        grids = image_tokens.unflatten(1, (self.model.spec.vit.grid_side, -1))
        return self.model.autoencoder.decode(grids.to(self.device)).movedim(1, -1)
