"""Train a model's own autoencoder. The library only ever runs it frozen, so this calls its layers directly."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, get_cosine_schedule_with_warmup

BATCH_SIZE, LEARNING_RATE = 8, 3e-3
COMMITMENT_WEIGHT, KL_WEIGHT = 0.25, 0.02
STEPS_BETWEEN_REVIVALS = 25


def train_vq(model: PreTrainedModel, levels: Tensor, steps: int) -> None:
    """A VQ-VAE (van den Oord et al., 2017) with codes of unit length."""
    vq = model.model.autoencoder
    used = torch.zeros(vq.codebook.num_embeddings, dtype=torch.bool)
    for step, pixels in enumerate(descend(vq, levels, steps)):
        latents = F.normalize(vq.quant_conv(vq.encoder(pixels)).movedim(1, -1), dim=-1)  # (batch, rows, columns, 8)
        if step % STEPS_BETWEEN_REVIVALS == 0 and step < 0.8 * steps:
            # A code that nothing chooses gets no gradient, so it moves to where a latent is.
            candidates = latents.detach().flatten(0, 2)
            vq.codebook.weight.data[~used] = candidates[torch.randint(len(candidates), (int((~used).sum()),))]
            used[:] = False
        codes = (latents @ F.normalize(vq.codebook.weight, dim=-1).T).argmax(-1)
        used[codes] = True
        vectors = vq.vectors(codes)
        straight_through = latents + (vectors - latents).detach()
        decoded = vq.decoder(vq.post_quant_conv(straight_through.movedim(-1, 1)))
        pull = F.mse_loss(vectors, latents.detach()) + COMMITMENT_WEIGHT * F.mse_loss(latents, vectors.detach())
        (F.mse_loss(decoded, pixels) + pull).backward()
    # The decoder's own table of codes starts from the codebook, which knows which codes look alike.
    model.model.generation.embedding.weight.data.copy_(2 * F.normalize(vq.codebook.weight.data, dim=-1))


def train_vae(model: PreTrainedModel, levels: Tensor, steps: int) -> None:
    """A VAE (Kingma and Welling, 2013). Its KL term keeps the latents near unit variance, as the flow's noise is."""
    vae = model.model.autoencoder
    upright_and_flipped = torch.cat([levels, levels.flip(1)])  # the edit draws items upside down
    for pixels in descend(vae, upright_and_flipped, steps):
        mean, log_variance = vae.encoder(pixels).chunk(2, dim=1)
        decoded = vae.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        (F.mse_loss(decoded, pixels) + KL_WEIGHT * kl / pixels[:, 0].numel()).backward()


def descend(autoencoder: nn.Module, levels: Tensor, steps: int) -> Iterator[Tensor]:
    """Yields batches (batch, 3, side, side) in -1..1, and after each one steps along the gradients that it left."""
    autoencoder.requires_grad_(True)
    optimizer = torch.optim.AdamW(autoencoder.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in range(steps):
        grey = levels[torch.randint(len(levels), (BATCH_SIZE,))] / 127.5 - 1
        yield grey[:, None].expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    autoencoder.requires_grad_(False)
