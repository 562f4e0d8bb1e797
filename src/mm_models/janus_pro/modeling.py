"""Janus-Pro: pictures to understand pass through SigLIP; pictures to draw are codes with their own table and head."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoints.layout import CheckpointLayout
from ..core.causal_lm import divisor
from ..core.model import Embedded, ImageTargets, MultimodalModel, Tokens
from ..errors import cannot_edit
from ..generation.drawing import DrawingForCausalLM, DrawingOutput, check_options, grid_shape, warn_untrained
from ..generation.guided import Branch, CodeHead, sample_codes
from ..generation.sampling import GeneratorChoice, Sampler, row_generators
from ..layers.autoencoder import CodeAutoencoder
from ..layers.decoder import Decoder
from ..layers.loss import IGNORED, next_token_pairs, summed_cross_entropy
from ..layers.mlp import MLP
from ..layers.step import Step
from ..layers.vit import SiglipTower
from ..processing.image_batch import PreparedImage, Purpose, encode_by_purpose, fill_slots, of_purpose, slots_of
from ..processing.padding import end_with
from .checkpoint import CONVERTED_LAYOUT, original_layout, unused_tensors
from .configuration import JanusConfigBase, JanusSpec, MMJanusProConfig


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

    def __init__(self, config: JanusConfigBase) -> None:
        super().__init__(config)
        self.spec, decoder = config.spec(), config.get_text_config().decoder_spec()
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

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        def patches(seen: Sequence[PreparedImage]) -> list[Tensor]:
            return [views[0] for views in self.vision_model([image.pixels for image in seen], self.backend)]

        def codes(targets: Sequence[PreparedImage]) -> list[Tensor]:
            return [self.autoencoder.encode(image.pixels).flatten() for image in targets]

        return encode_by_purpose(images, {Purpose.LOOK: patches, Purpose.TARGET: codes})

    def embed(self, tokens: Tokens, images: Sequence[PreparedImage], step: Step) -> Embedded:
        if not images:
            return Embedded(tokens.embeds, step)
        features = self.features(images)
        owner = self.image_slots(tokens, images, features)
        embeds, targets = tokens.embeds, None
        if patches := of_purpose(features, images, Purpose.LOOK):
            embeds = fill_slots(embeds, slots_of(owner, images, Purpose.LOOK), self.connect(patches))
        if codes := of_purpose(features, images, Purpose.TARGET):
            targets = ImageTargets(slots_of(owner, images, Purpose.TARGET), torch.cat(codes))
            embeds = fill_slots(embeds, targets.slots, [self.generation(targets.values)])
        return Embedded(embeds, step, targets)


class MMJanusProForCausalLM(DrawingForCausalLM):
    config_class = JanusConfigBase
    base_class = MMJanusProModel

    def generation_defaults(self) -> dict[str, Any]:
        # The converted checkpoints' guidance_scale is meant for pictures, but transformers would apply it to text.
        return super().generation_defaults() | {"guidance_scale": None}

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

    @torch.no_grad()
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
    ) -> DrawingOutput:
        """Draw each prompt of `apply_chat_template(..., generation_mode="image")`."""
        if pixel_values is not None:
            raise cannot_edit("Janus-Pro")
        check_options({"num_images_per_prompt": num_images_per_prompt}, {"guidance_scale": guidance_scale})
        stride = self.model.spec.conv.stride
        trained = self.model.spec.vit.grid_side * stride
        height, width = (trained if side is None else side for side in (height, width))
        rows, columns = grid_shape(height, width, stride)
        ids, real = end_with(
            *self.drawing_prompt(input_ids, attention_mask, None), self.config.token_id("boi_token_id")
        )
        self.check_room(real, rows * columns)
        if (height, width) != (trained, trained):
            warn_untrained(height, width, f"{trained}x{trained}")

        # The unconditional prompt keeps its first and last token. The pads between are attended to like any token.
        place = real.cumsum(1)
        blank = ids.masked_fill((place > 1) & (place < place[:, -1:]), self.config.token_id("pad_token_id"))
        branches = [Branch(guidance_scale, ids, real), Branch(1 - guidance_scale, blank, real)]
        sampler = Sampler(
            row_generators(generator, len(ids) * num_images_per_prompt), do_sample, temperature, top_p, top_k
        )
        head = self.model.generation.head
        code_head = CodeHead(self.model.generation, lambda hidden: head.activation(head.fc1(hidden)), head.fc2)
        codes = sample_codes(self.model, code_head, branches, rows * columns, sampler, progress_bar)
        tokens = codes.unflatten(1, (rows, columns))
        return DrawingOutput(self.decode_images(tokens), tokens=tokens)
