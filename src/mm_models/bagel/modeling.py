"""BAGEL: SigLIP patches and FLUX latents share one attention with the text, and latents are drawn by rectified flow."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoints.layout import CheckpointLayout
from ..checkpoints.source import Source
from ..core.causal_lm import divisor
from ..core.model import Embedded, ImageTargets, MultimodalModel, Tokens
from ..core.request_state import attach_state
from ..core.workload import Workload
from ..errors import InputError
from ..generation.drawing import DrawingForCausalLM, grid_shape
from ..generation.sampling import RowGenerators, normal
from ..layers.loss import IGNORED
from ..layers.mlp import MLP
from ..layers.step import Step
from ..layers.vit import SiglipTower
from ..processing.image_batch import (
    EncodedImage,
    ImageGeometry,
    PreparedImage,
    Purpose,
    encode_by_purpose,
    fill_slots,
    of_purpose,
    slots_of,
    unpack_images,
)
from .blocks import arrange, with_markers
from .configuration import VAE_FILE, MMBagelConfig, bagel_layout
from .drawing import generate_images
from .interleaved import generate_interleaved
from .latents import LatentAutoencoder, LatentInterface, PositionTable, shifted
from .mot import MoTDecoder, MoTStep, Routing, understanding_decoder

LATENT_PURPOSES = (Purpose.CONDITION, Purpose.TARGET)
NO_GENERATION_WEIGHTS = "This BAGEL was loaded with visual_gen=False, so it cannot draw. Load it without that option."
# The published generation_config.json is Qwen's, which the authors never read.
QWEN_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}

Timesteps = float | Sequence[float] | Tensor


class FlowPoint(NamedTuple):
    """Where training puts a target on the straight line from its latents (time 0) to noise (time 1)."""

    noise: Tensor  # (rows, columns, features)
    time: Tensor  # ()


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
    config: MMBagelConfig

    def __init__(self, config: MMBagelConfig) -> None:
        super().__init__(config)
        spec = config.decoder_spec()
        left_out = []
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

    @property
    def workload(self) -> Workload:
        """Drawing is sized for an edit, which has three branches and sees its source twice."""
        patches = (self.config.vit_limits.longest // self.config.vit_limits.stride) ** 2 * 3 // 4
        if not self.config.visual_gen:
            return Workload(patches, patches)
        latents = self.config.latent_table_side**2
        return Workload(patches, patches, self.config.latent_limits.longest, patches + latents, 3 * latents)

    def image_token_count(self, geometry: ImageGeometry) -> int:
        stride = (self.config.vit_limits if geometry.purpose == Purpose.LOOK else self.config.latent_limits).stride
        return (geometry.height // stride) * (geometry.width // stride)

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        encoders = {Purpose.LOOK: self.vit_patches, **dict.fromkeys(LATENT_PURPOSES, self.vae_posteriors)}
        return encode_by_purpose(images, encoders)

    def vit_patches(self, images: Sequence[PreparedImage]) -> list[Tensor]:  # each (rows, columns, channels)
        if not self.config.visual_und:
            raise InputError("This BAGEL was loaded with visual_und=False, so it cannot look at pictures.")
        features = self.vision_model([image.pixels for image in images], self.backend)
        rows = [image.geometry.height // self.vision_model.spec.patch_size for image in images]
        return [views[0].unflatten(0, (count, -1)) for views, count in zip(features, rows, strict=True)]

    def connect(self, images: Sequence[EncodedImage]) -> list[Tensor]:
        return [self.connector(image.features) for image in images]

    def vae_posteriors(self, images: Sequence[PreparedImage]) -> list[Tensor]:  # each (2, rows, columns, features)
        if not self.config.visual_gen:
            raise InputError(NO_GENERATION_WEIGHTS)
        return [self.autoencoder.posterior(image.pixels)[:, 0] for image in images]

    def embed(
        self,
        tokens: Tokens,
        images: Sequence[EncodedImage],
        step: Step,
        *,
        noise: Tensor | None = None,
        timestep: Timesteps | None = None,
        sample_posterior: bool = True,
        generators: RowGenerators | None = None,
    ) -> Embedded:
        """`noise` (patches of all targets, features) and `timestep` (one, or one a target) are otherwise drawn."""
        step = self.arrange_blocks(tokens, images, step)
        if not images:
            return Embedded(tokens.embeds, step)
        flow_points = self.flow_points(of_purpose(images, Purpose.TARGET), noise, timestep)
        vectors, velocities = self.embed_images(images, flow_points, sample_posterior, generators)
        embeds = fill_slots(tokens.embeds, tokens.image_index >= 0, vectors)
        if any(image.geometry.purpose in LATENT_PURPOSES for image in images):
            step = MoTStep(**vars(step), routing=Routing.of(slots_of(tokens.image_index, images, *LATENT_PURPOSES)))
        if not velocities:
            return Embedded(embeds, step)
        target_slots = slots_of(tokens.image_index, images, Purpose.TARGET)
        return Embedded(embeds, step, ImageTargets(target_slots, torch.cat(velocities)))

    def arrange_blocks(self, tokens: Tokens, images: Sequence[EncodedImage], step: Step) -> Step:
        block = with_markers(tokens.image_index)  # (batch, length)
        noisy = dropped = torch.zeros_like(block, dtype=torch.bool)
        if images:
            noisy = slots_of(block, images, Purpose.TARGET)
        if tokens.opens_sequence is None and self.config.block_end_token_id is not None:  # else position_ids count it
            dropped = ~tokens.attention_mask[:, tokens.past :] & (tokens.ids == self.config.block_end_token_id)
        return arrange(step, tokens, attach_state(step.cache, self.language_model.spec.depth), block, noisy, dropped)

    def embed_images(
        self,
        images: Sequence[EncodedImage],
        flow_points: Iterator[FlowPoint],
        sample_posterior: bool,
        generators: RowGenerators | None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each picture's embeddings (patches, width), and each target's velocity (patches, features)."""
        vectors, velocities = [], []
        for image in images:
            if image.geometry.purpose == Purpose.LOOK:
                vectors.append(self.connector(image.features))
                continue
            latents, deviation = image.features  # each (rows, columns, features)
            if sample_posterior:
                generator = generators[image.row] if generators else None
                latents = latents + deviation * normal(latents.shape, generator, latents.device)
            time = latents.new_zeros(())  # a picture to edit is clean
            if image.geometry.purpose == Purpose.TARGET:
                noise, time = (value.to(latents) for value in next(flow_points))
                velocities.append((noise - latents).flatten(0, 1))
                latents = latents.lerp(noise, time)
            vectors.append(self.generation(latents, time))
        return vectors, velocities

    def flow_points(
        self, targets: Sequence[EncodedImage], noise: Tensor | None, timestep: Timesteps | None
    ) -> Iterator[FlowPoint]:
        """Drawn picture by picture, so that a seed gives a target the same values however rows are batched."""
        counts = [self.image_token_count(target.geometry) for target in targets]
        features = self.generation.features
        if noise is not None and noise.shape != (sum(counts), features):
            raise InputError(f"noise has shape {tuple(noise.shape)}, but the targets need {(sum(counts), features)}.")
        for index, target in enumerate(targets):
            own_noise = torch.randn(counts[index], features) if noise is None else noise.split(counts)[index]
            time = self.random_time() if timestep is None else torch.as_tensor(timestep).expand(len(targets))[index]
            yield FlowPoint(own_noise.reshape(target.features.shape[1:]), time)

    def random_time(self, generator: torch.Generator | None = None) -> Tensor:
        return shifted(torch.randn((), generator=generator).sigmoid(), self.config.timestep_shift)

    def image_positions(self, tokens: int) -> int:
        return 1


class MMBagelForCausalLM(DrawingForCausalLM):
    config_class = MMBagelConfig
    base_class = MMBagelModel
    config: MMBagelConfig
    model: MMBagelModel

    picture_parts = ("drawing",)
    # The values of Flow-GRPO's recipes.
    exploration: ClassVar[dict[str, Any]] = {"num_inference_steps": 14, "noise_level": 1.3}
    clip_range, dpo_beta = 1e-5, 100.0

    generate_images = generate_images
    generate_interleaved = generate_interleaved

    def generation_settings(self, published: dict[str, Any]) -> dict[str, Any]:
        is_qwens = "top_k" in published and all(
            published.get(key, value) == value for key, value in QWEN_SAMPLING.items()
        )
        own = {key: value for key, value in published.items() if not (is_qwens and key in QWEN_SAMPLING)}
        return {"do_sample": False} | super().generation_settings(own)

    def sampling_options(self, options: dict[str, Any]) -> dict[str, Any]:
        # The authors sample without top-k. A greedy generation config that said so could not be saved.
        return {"top_k": 0} | options if options.get("do_sample") and not self.generation_config.top_k else options

    def check_size(self, height: int, width: int) -> None:
        grid_shape(height, width, self.config.latent_limits.stride, self.config.latent_limits.longest)

    def require_autoencoder(self, decoding: bool) -> None:
        if not self.config.visual_gen:
            raise InputError(NO_GENERATION_WEIGHTS)

    def picture_log_probs(self, batch: Mapping[str, Tensor], seeds: Sequence[int]) -> Tensor:
        """Diffusion-DPO's stand-in (Wallace et al., 2024): minus half the mean squared error at one point."""
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        times, noises = [], []
        for image in unpack_images(batch["pixel_values"], batch["image_sizes"]):
            if image.geometry.purpose == Purpose.TARGET:
                shape = self.model.image_token_count(image.geometry), self.model.generation.features
                times.append(self.model.random_time(generators[image.row]))
                noises.append(torch.randn(shape, generator=generators[image.row]))
        point: dict[str, Any] = {"noise": torch.cat(noises), "timestep": torch.stack(times)}
        losses, patches = self.picture_losses(**batch, **point, generators=generators)
        return -losses / patches / 2

    def loss(self, hidden: Tensor, labels: Tensor, targets: ImageTargets | None, items: int | Tensor | None) -> Tensor:
        """The authors' sum of two means. Under `Trainer`, which passes `items`, one mean over words and patches."""
        if targets is None:
            return super().loss(hidden, labels, targets, items)
        slots, velocities = (tensor.to(labels.device) for tensor in targets)
        words, word_count = self.text_loss(hidden, labels.masked_fill(slots, IGNORED))
        labelled = labels[slots] != IGNORED
        predicted = self.model.generation.velocity_proj(hidden[slots][labelled]).float().to(velocities.device)
        flow = F.mse_loss(predicted, velocities[labelled], reduction="none").mean(-1).to(words.device)  # (patches,)
        return words / divisor(items, word_count, words) + flow.sum() / divisor(items, len(flow), words)
