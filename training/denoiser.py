"""The demo's UNet and its noise schedule."""

import random

import torch
from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
from torch import Tensor

from training.autoencoder import encode_images
from training.fitting import fit
from training.scenes import SCENES, SHAPES, SIZE, draw_scenes, write_caption
from training.text import WIDTH

CAPTIONS_PER_SCENE = 48
# The schedule leaves an image's mean readable at t=999, unlike the pure noise that sampling starts from.
OFFSET_NOISE = 0.1
# Below this timestep some captions name the wrong colours. The UNet then trusts the colours that it sees
# over the text, so the two sides of guidance agree late in sampling and do not burn the colours.
LATE_TIMESTEP = 500
# Epsilon is nearly the input at high noise. At full weight, copying it would swamp every other gradient.
MAX_LOSS_WEIGHT = 8.0


def build_scheduler() -> EulerDiscreteScheduler:
    return EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        timestep_spacing="leading",
        steps_offset=1,
    )


def build_unet() -> UNet2DConditionModel:
    unet = UNet2DConditionModel(
        sample_size=SIZE // 8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 64, 64),
        attention_head_dim=(1, 2, 2),  # diffusers' name for the number of heads
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=2 * WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=16,
        projection_class_embeddings_input_dim=WIDTH + 6 * 16,
    )
    # The facts are sparse and the sizes say nothing, so start the embedding on the facts.
    torch.nn.init.normal_(unet.add_embedding.linear_1.weight[:, :WIDTH], std=0.7)
    torch.nn.init.zeros_(unet.add_embedding.linear_1.weight[:, WIDTH:])
    return unet


@torch.no_grad()
def encode_dataset(pipe: StableDiffusionXLPipeline, images_per_scene: int) -> tuple[Tensor, Tensor, Tensor]:
    """Latents (scene, image, 4, 16, 16), text states (scene, caption, 77, C), pooled (scene, caption, C)."""
    rng = random.Random(torch.initial_seed())
    latents, states, pooled = [], [], []
    for scene in SCENES:
        with torch.autocast(pipe.device.type, torch.bfloat16):
            latents.append(
                encode_images(pipe.vae, draw_scenes([scene] * images_per_scene, pipe.device)).float()
            )
        captions = [write_caption(scene, rng)[0] for _ in range(CAPTIONS_PER_SCENE)]
        usual, skipped = (
            pipe.encode_prompt(part, do_classifier_free_guidance=False, clip_skip=clip_skip)
            for part, clip_skip in ((captions[:-4], None), (captions[-4:], 1))
        )
        states.append(torch.cat((usual[0], skipped[0])))
        pooled.append(torch.cat((usual[2], skipped[2])))
    return torch.stack(latents) * pipe.vae.config.scaling_factor, torch.stack(states), torch.stack(pooled)


def train_unet(pipe: StableDiffusionXLPipeline, steps: int, batch: int, cuda_graph: bool) -> None:
    device = pipe.device
    latents, states, pooled = encode_dataset(pipe, images_per_scene=batch)  # a larger batch gets more data
    alphas = pipe.scheduler.alphas_cumprod.to(device)
    colourings = len(SCENES) // len(SHAPES)
    # Timesteps by quantile, densest in the middle of the schedule, where the outline takes shape.
    density = 0.5 + torch.linspace(0, torch.pi, len(alphas), device=device).sin()
    schedule = torch.searchsorted(
        density.cumsum(0) / density.sum(), torch.linspace(0, 0.9999, len(alphas)).to(device)
    )

    def pick(limit: int) -> Tensor:
        return torch.randint(limit, (batch,), device=device)

    def toss(chance: float) -> Tensor:
        return torch.rand(batch, device=device) < chance

    def compute_loss(step: int) -> Tensor:
        scene, caption = pick(len(SCENES)), pick(CAPTIONS_PER_SCENE)
        clean = latents[scene, pick(latents.shape[1])]
        # Evenly spread over the batch, which steadies the gradient.
        quantiles = (torch.arange(batch, device=device) * len(alphas) + pick(len(alphas))) // batch
        timesteps = schedule[quantiles]
        recoloured = scene - scene % colourings + pick(colourings)  # SCENES is ordered by shape
        scene = torch.where(toss(0.15) & (timesteps < LATE_TIMESTEP), recoloured, scene)
        kept = ~toss(0.08)[:, None]  # zeros stand for an absent negative prompt
        # Sizes and crops are random, so that the UNet learns to ignore them.
        time_ids = (8 * torch.randint(160, (batch, 6), device=device)).masked_fill(toss(0.5)[:, None], SIZE)
        time_ids[:, 2:4] *= toss(0.25)[:, None]

        alpha = alphas[timesteps].view(-1, 1, 1, 1)
        noise = torch.randn_like(clean) + OFFSET_NOISE * torch.randn_like(clean[..., :1, :1])
        noisy = alpha.sqrt() * clean + (1 - alpha).sqrt() * noise
        predicted = pipe.unet(
            noisy.contiguous(memory_format=torch.channels_last),
            timesteps,
            states[scene, caption] * kept[..., None],
            added_cond_kwargs={"text_embeds": pooled[scene, caption] * kept, "time_ids": time_ids},
        ).sample
        # 1 / alpha turns the error in epsilon into that in v, so the steps that settle the layout count.
        return ((predicted - noise).square() * (1 / alpha).clamp(max=MAX_LOSS_WEIGHT)).mean()

    fit(pipe.unet, compute_loss, steps, rate=2.5e-3, cuda_graph=cuda_graph)
