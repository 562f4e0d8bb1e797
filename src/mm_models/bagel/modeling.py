"""BAGEL: SigLIP patches and FLUX latents share one attention with the text, and latents are drawn by rectified flow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoints.layout import CheckpointLayout
from ..checkpoints.source import Source
from ..core.causal_lm import divisor
from ..core.model import Embedded, ImageTargets, MultimodalModel, Tokens
from ..errors import InputError
from ..generation.drawing import DrawingForCausalLM, grid_shape
from ..generation.sampling import RowGenerators, normal
from ..layers.loss import IGNORED
from ..layers.mlp import MLP
from ..layers.step import Step
from ..layers.vit import SiglipTower
from ..processing.image_batch import PreparedImage, Purpose, assign_slots, encode_by_purpose, fill_slots, slots_of
from .checkpoint import bagel_layout
from .configuration import VAE_FILE, MMBagelConfig
from .decoder import MoTDecoder, Routing, understanding_decoder
from .drawing import generate_images
from .latents import LatentAutoencoder, LatentInterface, PositionTable, shifted
from .sequence import arrange, with_markers

LATENT_PURPOSES = (Purpose.CONDITION, Purpose.TARGET)
NO_GENERATION_WEIGHTS = "This BAGEL was loaded with visual_gen=False, so it cannot draw. Load it without that option."


class PatchConnector(nn.Module):
    def __init__(self, config: MMBagelConfig) -> None:
        super().__init__()
        width = config.llm_config.hidden_size
        self.mlp = MLP(config.vit_config.hidden_size, width, config.connector_act, width)
        self.positions = PositionTable(config.vit_max_num_patch_per_side, width)

    def forward(self, grid: Tensor) -> Tensor:  # (rows, columns, channels) to (rows * columns, width)
        return self.mlp(grid.flatten(0, 1)) + self.positions(*grid.shape[:2])


class MMBagelModel(MultimodalModel):
    config_class = MMBagelConfig

    def __init__(self, config: MMBagelConfig) -> None:
        super().__init__(config)
        spec, left_out = config.decoder_spec(), []
        self.notes_slot = spec.depth
        self.language_model = MoTDecoder(spec) if config.visual_gen else understanding_decoder(spec)
        if config.visual_und:
            self.vision_model, self.connector = SiglipTower(config.vit_spec()), PatchConnector(config)
        else:
            left_out += [r"vision_model\.", r"connector\."]
        if config.visual_gen:
            self.generation, self.autoencoder = LatentInterface(config), LatentAutoencoder(config)
        else:
            left_out += [r"generation\.", r"autoencoder\."]
        self.left_out = tuple(left_out)
        self.post_init()

    @property
    def layout(self) -> CheckpointLayout:
        return bagel_layout(self.config.vit_config.patch_size)

    def extra_weight_files(self, files: list[str], source: Source) -> list[str]:
        """Fine-tunes keep the VAE in its own file, and have no index that lists it."""
        if not self.config.visual_gen or any(Path(file).name == VAE_FILE for file in files):
            return []
        return [str(path)] if (path := source.path(VAE_FILE)) else []

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        def patches(seen: Sequence[PreparedImage]) -> list[Tensor]:
            if not self.config.visual_und:
                raise InputError("This BAGEL was loaded with visual_und=False, so it cannot look at pictures.")
            features = self.vision_model([image.pixels for image in seen], self.backend)
            rows = (image.geometry.height // self.vision_model.spec.patch_size for image in seen)
            return [views[0].unflatten(0, (count, -1)) for views, count in zip(features, rows, strict=True)]

        def posteriors(latent: Sequence[PreparedImage]) -> list[Tensor]:
            if not self.config.visual_gen:
                raise InputError(NO_GENERATION_WEIGHTS)
            return [self.autoencoder.posterior(image.pixels)[:, 0] for image in latent]

        return encode_by_purpose(images, {Purpose.LOOK: patches, **dict.fromkeys(LATENT_PURPOSES, posteriors)})

    def embed(
        self,
        tokens: Tokens,
        images: Sequence[PreparedImage],
        step: Step,
        *,
        noise: Tensor | None = None,
        timestep: float | Sequence[float] | Tensor | None = None,
        sample_posterior: bool = True,
        generators: RowGenerators | None = None,
    ) -> Embedded:
        """`noise` (patches of all targets, features) and `timestep` (one, or one a target) are otherwise drawn."""
        embeds, targets = tokens.embeds, None
        block = torch.full_like(tokens.ids, -1)
        noisy = block >= 0
        if images:
            flow = self.flow_points(images, noise, timestep)
            vectors, velocities = [], []
            for image, features in zip(images, self.features(images), strict=True):
                if image.geometry.purpose == Purpose.LOOK:
                    vectors.append(self.connector(features))
                    continue
                (latents, deviation), time = features, features.new_zeros(())
                if sample_posterior:
                    generator = generators[image.row] if generators else None
                    latents = latents + deviation * normal(latents.shape, generator, latents.device)
                if image.geometry.purpose == Purpose.TARGET:
                    end, time = (value.to(latents) for value in next(flow))
                    velocities.append((end - latents).flatten(0, 1))
                    latents = latents.lerp(end, time)
                vectors.append(self.generation(latents, time))
            slot_ids = [self.config.token_id(field) for field in ("image_token_id", "latent_token_id")]
            owner = assign_slots(torch.isin(tokens.ids, block.new_tensor(slot_ids)), images, list(map(len, vectors)))
            embeds, block = fill_slots(embeds, owner >= 0, vectors), with_markers(owner)
            noisy = slots_of(block, images, Purpose.TARGET)
            if any(image.geometry.purpose in LATENT_PURPOSES for image in images):
                step = replace(step, context=Routing.of(slots_of(owner, images, *LATENT_PURPOSES)))
            if velocities:
                targets = ImageTargets(slots_of(owner, images, Purpose.TARGET), torch.cat(velocities))
        dropped = ~tokens.real[:, tokens.past :] & (tokens.ids == (self.config.block_end_token_id or -2))
        return Embedded(embeds, arrange(step, tokens.real, block, noisy, dropped, self.notes_slot), targets)

    def flow_points(
        self, images: Sequence[PreparedImage], noise: Tensor | None, timestep: float | Sequence[float] | Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each target, the noise (rows, columns, features) that its flow ends in, and how far along it is."""
        stride = self.config.latent_limits.stride
        layouts = [image.geometry for image in images if image.geometry.purpose == Purpose.TARGET]
        grids = [(layout.height // stride, layout.width // stride) for layout in layouts]
        counts, features = [rows * columns for rows, columns in grids], self.generation.features
        if noise is not None and noise.shape != (sum(counts), features):
            raise InputError(f"noise has shape {tuple(noise.shape)}, but the targets need {(sum(counts), features)}.")
        for index, grid in enumerate(grids):
            # Drawn picture by picture, so that a seed gives a target the same values however rows are batched.
            end = torch.randn(counts[index], features) if noise is None else noise.split(counts)[index]
            if timestep is None:
                yield end.unflatten(0, grid), shifted(torch.randn(()).sigmoid(), self.config.timestep_shift)
            else:
                yield end.unflatten(0, grid), torch.as_tensor(timestep).expand(len(grids))[index]


class MMBagelForCausalLM(DrawingForCausalLM):
    config_class = MMBagelConfig
    base_class = MMBagelModel

    generate_images = generate_images

    def generation_defaults(self) -> dict[str, Any]:
        # The published generation_config.json is Qwen's, which the authors never read.
        unset = dict.fromkeys(("temperature", "top_p", "repetition_penalty"))
        return super().generation_defaults() | unset | {"do_sample": False, "top_k": None}

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        # The authors sample without top-k. A greedy generation config that said so could not be saved.
        if keywords.get("do_sample") and not self.generation_config.top_k:
            keywords.setdefault("top_k", 0)
        return super().generate(*arguments, **keywords)

    def check_size(self, height: int, width: int) -> None:
        grid_shape(height, width, self.config.latent_limits.stride, self.config.latent_limits.longest)

    def require_autoencoder(self, decoding: bool) -> None:
        if not self.config.visual_gen:
            raise InputError(NO_GENERATION_WEIGHTS)

    def loss(self, hidden: Tensor, labels: Tensor, targets: ImageTargets | None, items: int | Tensor | None) -> Tensor:
        """The authors' sum of two means. Under `Trainer`, which passes `items`, one mean over words and patches."""
        if targets is None:
            return super().loss(hidden, labels, targets, items)
        slots, velocities = (tensor.to(labels.device) for tensor in targets)
        words, word_count = self.text_loss(hidden, labels.masked_fill(slots, IGNORED))
        labelled = labels[slots] != IGNORED
        predicted = self.model.generation.velocity_proj(hidden[slots][labelled]).float().to(velocities.device)
        flow = F.mse_loss(predicted, velocities[labelled], reduction="none").mean(-1).to(words.device)
        return words / divisor(items, word_count, words) + flow.sum() / divisor(items, len(flow), words)
