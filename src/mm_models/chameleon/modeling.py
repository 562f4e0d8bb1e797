"""Chameleon: one decoder over one vocabulary, in which a picture is a run of VQ codes."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from ..checkpoints.source import Source
from ..core.model import Embedded, ImageTargets, MultimodalModel, Tokens
from ..core.text_generation import Constraint
from ..core.workload import Workload
from ..errors import CheckpointError, InputError
from ..generation.drawing import DrawingForCausalLM, DrawingOutput, DrawingSteps, check_options, stepwise
from ..generation.guided import Branch, CodeHead, GuidedCodes
from ..generation.sampling import GeneratorChoice, Sampler, row_generators
from ..layers.attention import Attention
from ..layers.autoencoder import CodeAutoencoder, ConvDecoder, ConvSpec
from ..layers.decoder import Decoder, DecoderSpec
from ..layers.loss import IGNORED
from ..layers.norms import PerHeadLayerNorm
from ..layers.step import Step
from ..processing.batching import end_with
from ..processing.image_batch import EncodedImage, ImageGeometry, PreparedImage, unpack_images
from .configuration import LAYOUT, MMChameleonConfig
from .interleaved import generate_interleaved

QK_NORM_EPS = 1e-5  # whatever rms_norm_eps is


def decoder_layer(spec: DecoderSpec, index: int) -> nn.Module:
    heads = spec.attention
    q_norm, k_norm = (PerHeadLayerNorm(count, heads.head_dim, QK_NORM_EPS) for count in (heads.heads, heads.key_heads))
    return spec.block(Attention(heads, index, q_norm, k_norm))


class MMChameleonModel(MultimodalModel):
    config_class = MMChameleonConfig
    layout = LAYOUT
    has_one_image_size = True
    needs_image_sizes = False

    def __init__(self, config: MMChameleonConfig) -> None:
        super().__init__(config)
        spec = replace(config.decoder_spec(), norm_after=config.swin_norm)
        vq = config.vq_config
        self.language_model = Decoder(spec, [decoder_layer(spec, index) for index in range(spec.depth)])
        self.autoencoder = CodeAutoencoder(
            vq.conv_spec(), vq.num_embeddings, vq.embed_dim, unit_length=False, has_decoder=bool(config.has_vq_decoder)
        )
        self.post_init()

    @cached_property
    def code_token_ids(self) -> Tensor:
        return torch.tensor(self.config.code_token_ids())

    @property
    def workload(self) -> Workload:
        side = self.config.vq_config.resolution
        codes = (side // self.autoencoder.spec.stride) ** 2
        return Workload(0, codes, side, drawing_keys=2 * codes)

    def image_token_count(self, geometry: ImageGeometry) -> int:
        stride = self.autoencoder.spec.stride
        return (geometry.height // stride) * (geometry.width // stride)

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        return [self.autoencoder.encode(image.pixels).flatten() for image in images]

    def code_tokens(self, images: Sequence[EncodedImage]) -> Tensor:
        """The tokens that the pictures' placeholders stand for, one picture after another."""
        codes = torch.cat([image.features for image in images])
        return self.code_token_ids.to(codes.device)[codes]

    def connect(self, images: Sequence[EncodedImage]) -> list[Tensor]:
        return list(self.get_input_embeddings()(self.code_tokens(images).view(len(images), -1)))

    def with_codes(self, ids: Tensor, pixel_values: Tensor | None, image_sizes: Tensor | None) -> Tensor:
        """A checked prompt with its placeholders replaced."""
        if pixel_values is None:
            return ids
        images = unpack_images(pixel_values.to(ids.device), image_sizes)
        image_index = self.match_images(ids, torch.ones_like(ids, dtype=torch.bool), images, False, checked=True)
        return ids.masked_scatter(image_index >= 0, self.code_tokens(self.encode(images)).to(ids.device))

    def embed(self, tokens: Tokens, images: Sequence[EncodedImage], step: Step) -> Embedded:
        if not images:
            return Embedded(tokens.embeds, step)
        targets = ImageTargets(tokens.image_index >= 0, self.code_tokens(images).to(tokens.ids.device))
        # Through the embedding as a batch, because hooks on it, such as NEFTune's, expect one.
        ids = tokens.ids.clamp(min=0).masked_scatter(*targets)
        embeds = torch.where(targets.slots[..., None], self.get_input_embeddings()(ids), tokens.embeds)
        return Embedded(embeds, step, targets)


class MMChameleonForCausalLM(DrawingForCausalLM):
    config_class = MMChameleonConfig
    base_class = MMChameleonModel
    model: MMChameleonModel
    max_guidance_branches = 3
    drawing_modules = ("lm_head",)  # Anole learned to draw by training only this

    generate_interleaved = generate_interleaved

    def generation_settings(self, published: dict[str, Any]) -> dict[str, Any]:
        # Meta samples. The published files say nothing of it.
        sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 0}
        defaults = (sampling if published.get("do_sample", True) else {}) | {"repetition_penalty": 1.2}
        return defaults | super().generation_settings(published)

    @cached_property
    def non_text_ids(self) -> Tensor:
        return torch.tensor(self.config.non_text_token_ids())

    def text_bias(self) -> Tensor:
        """(vocabulary,): 0 for the tokens that text may hold, minus infinity for the others."""
        return torch.zeros(self.config.vocab_size).index_fill(0, self.non_text_ids, -math.inf).to(self.device)

    def text_constraints(self) -> list[Constraint]:
        bias = self.text_bias()
        return [lambda _, scores: scores + bias.to(scores.device)]

    def loss(self, hidden: Tensor, labels: Tensor, targets: ImageTargets | None, items: int | Tensor | None) -> Tensor:
        """A placeholder among the labels stands for its code, as it does in the input."""
        if targets is not None:
            coded = labels.masked_scatter(*(tensor.to(labels.device) for tensor in targets))
            labels = coded.masked_fill(labels == IGNORED, IGNORED)
        return super().loss(hidden, labels, None, items)

    def attach_vq_decoder(self, source: str | os.PathLike[str]) -> None:
        """Take the VQ decoder from Meta's `vqgan.ckpt`, or from a checkpoint. It is saved with the model."""
        autoencoder = self.model.autoencoder
        device = autoencoder.post_quant_conv.weight.device
        decoder = load_vq_decoder(source, autoencoder.spec)
        autoencoder.decoder = decoder.to(self.device if device.type == "meta" else device)
        self.config.has_vq_decoder = True

    def require_autoencoder(self, decoding: bool) -> None:
        if decoding and self.model.autoencoder.decoder is None:
            raise InputError(
                "This Chameleon checkpoint has no VQ decoder, so it cannot draw. Attach one with "
                "model.attach_vq_decoder(source) or `vq_decoder`, where the source is Meta's "
                "tokenizer/vqgan.ckpt or leloy/Anole-7b-v0.1-hf. Meta's own weights were released untrained for "
                "drawing; Anole draws as it is."
            )

    def check_size(self, height: int, width: int) -> None:
        if {height, width} != {side := self.config.vq_config.resolution}:
            raise InputError(f"Cannot draw {width}x{height}: this model draws {side}x{side} only.")

    @property
    def grid_side(self) -> int:
        return self.config.vq_config.resolution // self.model.autoencoder.spec.stride

    def picture_tokens(self, height: int | None = None, width: int | None = None) -> int:
        return self.grid_side**2

    @stepwise
    def generate_images(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        *,
        guidance_scale: float = 3.0,
        image_guidance_scale: float = 1.2,
        num_images_per_prompt: int = 1,
        generator: GeneratorChoice = None,
        height: int | None = None,
        width: int | None = None,
        do_sample: bool = True,
        temperature: float = 0.7,
        top_p: float | None = 0.9,
        top_k: int | None = None,
        progress_bar: bool = False,
    ) -> DrawingSteps:
        """Draw each prompt of `apply_chat_template(..., generation_mode="image")`. Its pictures guide the result."""
        scales: dict[str, float | None] = {
            "guidance_scale": guidance_scale,
            "image_guidance_scale": image_guidance_scale,
        }
        check_options({"num_images_per_prompt": num_images_per_prompt}, scales)
        self.check_size(*(self.config.vq_config.resolution if side is None else side for side in (height, width)))
        ids, mask = self.drawing_prompt(input_ids, attention_mask, pixel_values, image_sizes)
        ids, mask = end_with(ids, mask, self.config.token_id("boi_token_id"))
        self.check_room(mask, self.grid_side**2)
        generators = row_generators(generator, len(ids) * num_images_per_prompt)
        sampler = Sampler(generators, do_sample, temperature, top_p, top_k)
        ids = self.model.with_codes(ids, pixel_values, image_sizes)
        branches = self.guidance_branches(ids, mask, guidance_scale, image_guidance_scale)
        codes = yield GuidedCodes(self, branches, self.grid_side**2, sampler, progress_bar)
        tokens = codes.unflatten(1, (self.grid_side, self.grid_side))
        return DrawingOutput(self.decode_images(tokens), tokens=tokens)

    def guidance_branches(self, ids: Tensor, mask: Tensor, text_scale: float, image_scale: float) -> list[Branch]:
        """Meta's u + image_scale * (i - u) + text_scale * (f - i), of the full, image-only and bare inputs."""
        bos, boi, eoi = map(self.config.token_id, ("bos_token_id", "boi_token_id", "eoi_token_id"))
        bare = ids.new_tensor([bos, boi]).expand(len(ids), -1)
        full = Branch(text_scale, ids, mask)
        unconditional = partial(Branch, ids=bare, keep=torch.ones_like(bare))
        is_code = torch.isin(ids, self.model.code_token_ids.to(ids.device)) & mask
        if not is_code.any():  # then i is u
            return [full, unconditional(1 - text_scale)]
        images_only = is_code | (torch.isin(ids, ids.new_tensor([bos, boi, eoi])) & mask)
        return [full, Branch(image_scale - text_scale, ids, images_only), unconditional(1 - image_scale)]

    def code_head(self) -> CodeHead:
        device = self.device
        token_ids = self.model.code_token_ids.to(device)

        def whole_head(states: Tensor) -> Tensor:
            logits = self.lm_head(states)
            return logits[:, token_ids.to(logits.device)]

        project: Callable[[Tensor], Tensor] = whole_head
        # The image rows can be cut out of a plain matrix only, not from an adapted, packed or offloaded one.
        if type(self.lm_head) is nn.Linear and self.lm_head.weight.device == device:
            project = partial(F.linear, weight=self.lm_head.weight[token_ids].to(self.dtype))
        return CodeHead(
            lambda codes: self.get_input_embeddings()(token_ids[codes.to(device)]),
            lambda hidden: hidden.to(device),
            project,
        )


def load_vq_decoder(name: str | os.PathLike[str], spec: ConvSpec) -> ConvDecoder:
    """Meta's Hub checkpoints lack it, so it comes from Meta's vqgan.ckpt, or from a checkpoint such as Anole."""
    tensors = from_vqgan_file(Path(name)) if Path(name).suffix == ".ckpt" else from_checkpoint(Source.of(name))
    if not tensors:
        raise CheckpointError(f"{name} holds no VQ decoder.")
    with torch.device("meta"):
        decoder = ConvDecoder(spec)
    try:
        decoder.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        raise CheckpointError(f"The VQ decoder of {name} does not fit this model. {error}") from None
    return decoder.float().requires_grad_(False)


def from_vqgan_file(path: Path) -> dict[str, Tensor]:
    stored = torch.load(path, map_location="cpu", weights_only=True).get("state_dict", {})
    return {name.removeprefix("decoder."): tensor for name, tensor in stored.items() if name.startswith("decoder.")}


def from_checkpoint(source: Source) -> dict[str, Tensor]:
    prefix = "model.vqmodel.decoder."
    tensors: dict[str, Tensor] = {}
    for file in source.weight_files():
        if names := [name for name in source.shapes(file) if name.startswith(prefix)]:  # only these are downloaded
            with safe_open(source.required_path(file), "pt") as stored:
                tensors |= {name.removeprefix(prefix): stored.get_tensor(name) for name in names}
    return tensors
