"""Chameleon: one decoder over one vocabulary, in which a picture is a run of VQ codes."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoints.layout import CheckpointLayout
from ..core.model import Embedded, ImageTargets, MultimodalModel, Tokens
from ..errors import InputError
from ..generation.drawing import DrawingForCausalLM, DrawingOutput, check_options
from ..generation.guided import Branch, CodeHead, sample_codes
from ..generation.sampling import GeneratorChoice, Sampler, row_generators
from ..kernels.narrow_linear import NarrowLinear
from ..layers.attention import Attention
from ..layers.autoencoder import CodeAutoencoder
from ..layers.decoder import Decoder, DecoderSpec
from ..layers.loss import IGNORED
from ..layers.norms import PerHeadLayerNorm
from ..layers.step import Step
from ..processing.image_batch import PreparedImage, assign_slots, fill_slots, unpack_images
from ..processing.padding import end_with
from .checkpoint import LAYOUT, load_vq_decoder
from .configuration import MMChameleonConfig
from .interleaved import generate_interleaved

QK_NORM_EPS = 1e-5  # whatever rms_norm_eps is


def decoder_layer(spec: DecoderSpec, slot: int) -> nn.Module:
    heads = spec.attention
    q_norm, k_norm = (PerHeadLayerNorm(count, heads.head_dim, QK_NORM_EPS) for count in (heads.heads, heads.key_heads))
    return spec.block(Attention(heads, slot, q_norm, k_norm))


class MMChameleonModel(MultimodalModel):
    config_class = MMChameleonConfig

    def __init__(self, config: MMChameleonConfig) -> None:
        super().__init__(config)
        spec, vq = replace(config.decoder_spec(), norm_after=config.swin_norm), config.vq_config
        self.language_model = Decoder(spec, [decoder_layer(spec, slot) for slot in range(spec.depth)])
        self.autoencoder = CodeAutoencoder(
            vq.conv_spec(), vq.num_embeddings, vq.embed_dim, unit_length=False, has_decoder=bool(config.has_vq_decoder)
        )
        self.post_init()

    @property
    def layout(self) -> CheckpointLayout:
        return LAYOUT

    @cached_property
    def code_token_ids(self) -> Tensor:
        return torch.tensor(self.config.code_token_ids())

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        return [self.autoencoder.encode(image.pixels).flatten() for image in images]

    def code_tokens(self, ids: Tensor, images: Sequence[PreparedImage]) -> ImageTargets:
        """The placeholders in `ids`, and the tokens that they stand for."""
        codes = self.features(images)
        owner = assign_slots(ids == self.config.token_id("image_token_id"), images, list(map(len, codes)))
        return ImageTargets(owner >= 0, self.code_token_ids[torch.cat(codes).cpu()].to(ids.device))

    def with_codes(self, ids: Tensor, pixel_values: Tensor | None, image_sizes: Tensor | None) -> Tensor:
        if pixel_values is None:
            return ids
        return ids.masked_scatter(*self.code_tokens(ids, unpack_images(pixel_values.to(ids.device), image_sizes)))

    def embed(self, tokens: Tokens, images: Sequence[PreparedImage], step: Step) -> Embedded:
        if not images:
            return Embedded(tokens.embeds, step)
        codes = self.code_tokens(tokens.ids, images)
        return Embedded(
            fill_slots(tokens.embeds, codes.slots, [self.get_input_embeddings()(codes.values)]), step, codes
        )


class MMChameleonForCausalLM(DrawingForCausalLM):
    config_class = MMChameleonConfig
    base_class = MMChameleonModel
    drawing_modules = ("lm_head",)  # Anole learned to draw by training only this

    generate_interleaved = generate_interleaved

    def generation_defaults(self) -> dict[str, Any]:
        sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.2}
        return super().generation_defaults() | sampling

    @cached_property
    def text_bias(self) -> Tensor:
        """(vocabulary,): 0 for the tokens that text may hold, minus infinity for the others."""
        allowed = torch.tensor(self.config.text_token_ids())
        return torch.full((self.config.vocab_size,), -math.inf).index_fill(0, allowed, 0)

    def text_constraints(self) -> list[Callable[[Tensor, Tensor], Tensor]]:
        bias = self.text_bias.to(self.device)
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
        autoencoder.decoder = load_vq_decoder(source, autoencoder.spec).to(
            self.device if device.type == "meta" else device
        )
        self.config.has_vq_decoder = True

    def require_autoencoder(self, decoding: bool) -> None:
        if decoding and self.model.autoencoder.decoder is None:
            raise InputError(
                "This Chameleon checkpoint has no VQ decoder, so it cannot draw. Attach one with "
                "model.attach_vq_decoder(source), or --vq-decoder on the command line, where the source is Meta's "
                "tokenizer/vqgan.ckpt or leloy/Anole-7b-v0.1-hf. Meta's own weights were released untrained for "
                "drawing; Anole draws as it is."
            )

    def check_size(self, height: int, width: int) -> None:
        if {height, width} != {side := self.config.vq_config.resolution}:
            raise InputError(f"Cannot draw {width}x{height}: this model draws {side}x{side} only.")

    @property
    def grid_side(self) -> int:
        return self.config.vq_config.resolution // self.model.autoencoder.spec.stride

    @torch.no_grad()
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
    ) -> DrawingOutput:
        """Draw each prompt of `apply_chat_template(..., generation_mode="image")`. Its pictures guide the result."""
        scales: dict[str, float | None] = {
            "guidance_scale": guidance_scale,
            "image_guidance_scale": image_guidance_scale,
        }
        check_options({"num_images_per_prompt": num_images_per_prompt}, scales)
        self.check_size(*(self.config.vq_config.resolution if side is None else side for side in (height, width)))
        ids, real = self.drawing_prompt(input_ids, attention_mask, pixel_values)
        ids, real = end_with(ids, real, self.config.token_id("boi_token_id"))
        self.check_room(real, self.grid_side**2)
        sampler = Sampler(
            row_generators(generator, len(ids) * num_images_per_prompt), do_sample, temperature, top_p, top_k
        )
        ids = self.model.with_codes(ids, pixel_values, image_sizes)
        branches = self.guidance_branches(ids, real, guidance_scale, image_guidance_scale)
        codes = sample_codes(self.model, self.code_head(), branches, self.grid_side**2, sampler, progress_bar)
        tokens = codes.unflatten(1, (self.grid_side, self.grid_side))
        return DrawingOutput(self.decode_images(tokens), tokens=tokens)

    def guidance_branches(self, ids: Tensor, real: Tensor, text_scale: float, image_scale: float) -> list[Branch]:
        """Meta's u + image_scale * (i - u) + text_scale * (f - i), of the full, image-only and bare inputs."""
        bos, boi, eoi = map(self.config.token_id, ("bos_token_id", "boi_token_id", "eoi_token_id"))
        bare = ids.new_tensor([bos, boi]).expand(len(ids), -1)
        full = Branch(text_scale, ids, real)
        unconditional = partial(Branch, ids=bare, keep=torch.ones_like(bare))
        is_code = torch.isin(ids, self.model.code_token_ids.to(ids.device)) & real
        if not is_code.any():  # then i is u
            return [full, unconditional(1 - text_scale)]
        images_only = is_code | (torch.isin(ids, ids.new_tensor([bos, boi, eoi])) & real)
        return [full, Branch(image_scale - text_scale, ids, images_only), unconditional(1 - image_scale)]

    def code_head(self) -> CodeHead:
        device = self.device
        token_ids = self.model.code_token_ids.to(device)

        def whole_head(states: Tensor) -> Tensor:
            logits = self.lm_head(states)
            return logits[:, token_ids.to(logits.device)]

        project: Callable[[Tensor], Tensor] = whole_head
        # The image rows can be cut out of a plain matrix only, not from an adapted, quantised or offloaded one.
        if type(self.lm_head) in (nn.Linear, NarrowLinear) and self.lm_head.weight.device == device:
            project = partial(F.linear, weight=self.lm_head.weight[token_ids].to(self.dtype))
        return CodeHead(
            lambda codes: self.get_input_embeddings()(token_ids[codes.to(device)]),
            lambda hidden: hidden.to(device),
            project,
        )
