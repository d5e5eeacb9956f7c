"""The models, and diffusers' pipeline and ours on the same weights."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import NamedTuple
from unittest.mock import patch

import torch

from accel_diffusion import EngineBuilder
from accel_diffusion.families.files.loader import TransformerLoader
from accel_diffusion.families.loading import copy_checkpoint
from accel_diffusion.pipelines.pipeline import AcceleratedPipeline
from accel_diffusion.weights.component import Component
from random_models import flow, flux1, flux3, krea, qwen_image

from .. import peers
from ..subject import SHRINK
from ..timing import CUDA, DEVICE

BRAIN = torch.bfloat16 if CUDA else torch.float32
PROMPT = "a lighthouse at dusk"
CAPTION = " ".join([PROMPT] * 60)  # for FLUX.3, which reads long ones
TIMESTEP = 500.0  # BF16 holds it exactly, and diffusers' klein would round another
FLUX_GUIDANCE = 4.0  # BF16 holds 1000 times this exactly too
# An encoder that needs the same kernels as the whole one, and much less memory.
NARROW_ENCODER = {"vocab_size": 1024, "intermediate_size": 2048}


def z_image_step(pipe, latents, prompt):
    time = torch.full([1], 1 - TIMESTEP / 1000, device=latents.device)
    return lambda: -pipe.transformer([latents.transpose(0, 1)], time, [prompt]).sample[0].transpose(0, 1)


def klein_step(pipe, latents, prompt):
    ids = {"img_ids": pipe._prepare_latent_ids(latents), "txt_ids": pipe._prepare_text_ids(prompt[None])}
    ids = {name: value.to(latents.device) for name, value in ids.items()}
    inputs = (
        pipe._pack_latents(latents),
        prompt[None],
        torch.full([1], TIMESTEP / 1000, device=latents.device),
    )
    return lambda: pipe.transformer(*inputs, **ids).sample.transpose(1, 2).reshape(latents.shape)


def flux_conditioning(config, prompt):
    """Some of the prompt's own values stand for CLIP's pooled vector."""
    pooled = prompt[:1, : config["pooled_projection_dim"]]
    return {"pooled_prompt_embeds": list(pooled), "guidance_scale": FLUX_GUIDANCE}


def flux_step(pipe, latents, prompt):
    (height, width), device = latents.shape[2:], latents.device
    inputs = (
        pipe._pack_latents(latents, *latents.shape),
        prompt[None],
        torch.stack(flux_conditioning(pipe.transformer.config, prompt)["pooled_prompt_embeds"]),
        torch.full([1], TIMESTEP / 1000, device=device),
        pipe._prepare_latent_image_ids(1, height // 2, width // 2, device, torch.float32),
        torch.zeros(len(prompt), 3, device=device),
        torch.full([1], FLUX_GUIDANCE, device=device),
    )
    return lambda: pipe._unpack_latents(pipe.transformer(*inputs).sample, 8 * height, 8 * width, 8)


def flux3_step(pipe, latents, prompt):
    """A flow map's goes all the way to the picture."""
    from diffusers.modular_pipelines.flux3.before_denoise import Flux3TextRoPEInputsStep, _prepare_image_ids

    time = torch.full([1], TIMESTEP / 1000, device=latents.device)
    ids = _prepare_image_ids(*latents.shape[2:], 0.5), Flux3TextRoPEInputsStep._prepare_text_ids(prompt[None])
    inputs = latents.flatten(2).transpose(1, 2), prompt[None], time, *(x.to(latents.device) for x in ids)
    target = 0 * time if pipe.transformer.config.flow_map else None
    return lambda: (
        pipe.transformer(*inputs, target_timestep=target).sample.transpose(1, 2).reshape(latents.shape)
    )


def qwen_image_step(pipe, latents, prompt):
    """A step after the first, which left the prompt's keys and values."""
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    patches, device = latents.flatten(2).transpose(1, 2), latents.device
    slots = torch.arange(len(prompt) + patches.shape[1] // 4, device=device)[None] >= len(prompt)
    time, shapes = torch.full([1], TIMESTEP / 1000, device=device), [[(1, *latents.shape[2:])]]
    cache = QwenImage21KVCache(len(pipe.transformer.transformer_blocks))
    step = partial(pipe.transformer, patches, prompt[None], time, shapes, slots, kv_cache=cache)
    with torch.no_grad():
        step(kv_cache_mode="extract")
    return lambda: step(kv_cache_mode="cached").sample.transpose(1, 2).reshape(latents.shape)


def krea_step(pipe, latents, prompt):
    (height, width), device = latents.shape[2:], latents.device
    inputs = (
        pipe._pack_latents(latents, *latents.shape),
        prompt[None].unflatten(2, (pipe.transformer.config.num_text_layers, -1)),
        torch.full([1], TIMESTEP / 1000, device=device),
        pipe.prepare_position_ids(len(prompt), height // 2, width // 2, device),
    )
    return lambda: pipe._unpack_latents(pipe.transformer(*inputs).sample, 8 * height, 8 * width)[:, :, 0]


def krea_prompt(pipe):
    """Without its padding, and with each token's states side by side."""
    embeds, mask = pipe.encode_prompt(PROMPT)
    return embeds[mask].flatten(1)


class Setting(NamedTuple):
    build: Callable  # diffusers' pipeline
    full: dict
    tiny: dict
    shallow: dict  # the changes to `full` that leave one block of each kind
    step: Callable  # diffusers' velocity at `TIMESTEP`, as a function
    steps: int
    published_steps: int  # of the figure that others have published
    guidance: tuple[float, float] | None  # none, and the base model's, if diffusers takes a guidance_scale
    latents: tuple[int, int] = (16, 8)  # their channels, and the pixels to a side of one
    true_cfg: dict | None = None  # the arguments of a guided request, if the usual one is not guided
    arguments: dict | None = None  # of every request
    prompt: str = PROMPT
    references: int = 2  # pictures in an edit
    twin: str | None = None  # a family whose networks have the same shapes
    encode: Callable = lambda pipe: pipe.encode_prompt(PROMPT)[0][0]


def _base_klein(*arguments, **options):
    """It takes guidance if asked, and without any does the work of the distilled model."""
    return flow.random_klein(*arguments, **options, distilled=False)


FLUX1 = Setting(
    flux1.random_flux,
    flux1.FLUX,
    flux1.TINY_FLUX,
    {"transformer": {"num_layers": 1, "num_single_layers": 2}, "text_encoder_2": {"num_layers": 2}},
    flux_step,
    steps=28,
    published_steps=28,
    guidance=(3.5, 3.5),
    true_cfg={"negative_prompt": "", "true_cfg_scale": 4.0},
)
FAMILIES = {
    "z-image": Setting(
        flow.random_z_image,
        flow.Z_IMAGE,
        flow.TINY_Z_IMAGE,
        {
            "transformer": {"n_layers": 1, "n_refiner_layers": 1},
            "text_encoder": NARROW_ENCODER | {"num_hidden_layers": 2},
        },
        z_image_step,
        steps=8,
        published_steps=9,
        guidance=(0.0, 5.0),
    ),
    "klein": Setting(
        _base_klein,
        flow.KLEIN,
        flow.TINY_KLEIN,
        {
            "transformer": {"num_layers": 1, "num_single_layers": 2},
            "text_encoder": NARROW_ENCODER | {"num_hidden_layers": 28},
        },
        klein_step,
        steps=4,
        published_steps=4,
        guidance=(1.0, 4.0),
        latents=(128, 16),
    ),
    "flux1": FLUX1,
    "kontext": FLUX1._replace(
        build=partial(flux1.random_flux, variant="kontext"),
        arguments={"max_area": (1024 // SHRINK) ** 2, "_auto_resize": False},
        references=1,
    ),
    **{
        name: Setting(
            partial(flux3.random_flux3, distilled=guidance is None),
            flux3.FLUX3,
            flux3.TINY_FLUX3,
            {"transformer": {"num_layers": 1, "num_single_layers": 3}, "text_encoder": NARROW_ENCODER},
            flux3_step,
            steps=steps,
            published_steps=steps,
            guidance=guidance,
            latents=(128, 16),
            prompt=CAPTION,
            twin="flux3" if guidance else None,
        )
        for name, steps, guidance in (("flux3", 16, None), ("flux3-base", 50, (3.5, 3.5)))  # always guided
    },
    "qwen-image": Setting(
        qwen_image.random_qwen_image,
        qwen_image.QWEN_IMAGE,
        qwen_image.TINY_QWEN_IMAGE,
        {
            "transformer": {"num_layers": 2},
            "text_encoder": NARROW_ENCODER | {"num_hidden_layers": 2},
            "vision": {"depth": 1, "deepstack_visual_indexes": [0]},
        },
        qwen_image_step,
        steps=40,
        published_steps=40,
        guidance=None,
        latents=(64, 16),
        true_cfg={"negative_prompt": "", "true_cfg_scale": 4.0},
        arguments={"output_resolution": 1024 // SHRINK},
    ),
    "krea": Setting(
        krea.random_krea,
        krea.KREA,
        krea.TINY_KREA,
        {
            "transformer": {"num_layers": 2},
            "text_encoder": NARROW_ENCODER,
            "vision": {"depth": 1, "deepstack_visual_indexes": [0]},
        },
        krea_step,
        steps=8,
        published_steps=8,
        guidance=(0.0, 4.5),
        encode=krea_prompt,
    ),
}


def _shared(module):
    config = module.config
    config = config.to_dict() if hasattr(config, "to_dict") else config
    return Component.from_tensors(type(module), config, module.state_dict(), "The random model")


def stop(pipe, step, timestep, tensors):
    """A callback that ends a request after one step."""
    pipe._interrupt = True
    return {}


def sized(width, height):
    return {"width": width // SHRINK // 16 * 16, "height": height // SHRINK // 16 * 16}


class Subject:
    """One family's weights on the device. While `warming`, they have one block of each kind."""

    def __init__(self, family, warming=False, hostile=False):
        self.setting, self.warming, self.autotuned = FAMILIES[family], warming, False
        self.configs = self.setting.full if CUDA else self.setting.tiny
        if warming and CUDA:
            self.configs = {
                name: own | self.setting.shallow.get(name, {}) for name, own in self.configs.items()
            }
        self.theirs = self.setting.build(self.configs, hostile=hostile, device=DEVICE, dtype=BRAIN)

    @cached_property
    def checkpoint(self):
        """Its parameters are diffusers' own tensors."""
        layers_may_be_missing = patch.object(TransformerLoader, "_check_fit")
        with layers_may_be_missing if self.warming else nullcontext():
            return copy_checkpoint(self.theirs, _shared)

    @property
    def text_encoders(self):
        return [model for name, model in self.theirs.components.items() if name.startswith("text_encoder")]

    def share_blocks(self):
        """diffusers' blocks take the first one's weights. They outgrow the cache, so the time stays."""
        for model in (self.theirs.transformer, *self.text_encoders):
            first = {}
            for name, x in model.named_parameters():
                x.data = first.setdefault((re.sub(r"\.\d+\.", ".", name, count=1), x.shape), x.data)

    def ours(self, precision=None, **options):
        precision = None if precision == "bf16" else precision
        backend = "auto" if CUDA else "torch"
        builder = EngineBuilder(backend, DEVICE, precision=precision, progress=False, **options)
        pipe = AcceleratedPipeline(self.checkpoint, builder)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def compile_peer(self, dynamic=False):
        """Each block and the VAE's decoder. Blocks of one class share their compiled code."""
        _ = self.checkpoint  # before the VAE's weights are laid out anew
        options = {"dynamic": dynamic, "backend": "inductor" if CUDA else "eager"}
        self.theirs.transformer.compile_repeated_blocks(**options)
        for x in self.theirs.vae.parameters():
            if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim):
                x.data = x.data.to(memory_format=layout)
        self.theirs.vae.decoder.compile(**options)

    def draw(self, pipe, width=1024, height=1024, steps=None, guided=False, **arguments):
        steps = steps or self.setting.steps
        request = {"prompt": self.setting.prompt} | sized(width, height) | (self.setting.arguments or {})
        request |= {"guidance_scale": self.setting.guidance[guided]} if self.setting.guidance else {}
        request |= (guided and self.setting.true_cfg) or {}
        request["num_inference_steps"] = min(steps, 2) if self.warming else steps
        request["generator"] = torch.Generator(DEVICE).manual_seed(0)
        with peers.tuned_cudnn() if pipe is self.theirs and self.autotuned else nullcontext():
            return pipe(**request | arguments).images

    @torch.no_grad()
    def step_inputs(self):
        """Latents at 1024x1024 and an encoded prompt."""
        (channels, factor), generator = self.setting.latents, torch.Generator().manual_seed(1)
        side = sized(1024, 1024)["width"] // factor
        latents = torch.randn(1, channels, side, side, generator=generator).to(DEVICE, BRAIN)
        return latents, self.setting.encode(self.theirs)

    def their_step(self, latents, prompt):
        return torch.no_grad()(self.setting.step(self.theirs, latents, prompt))

    @staticmethod
    def our_step(pipe, latents, prompt):
        denoiser, config = pipe.model.denoiser_class(pipe.engines), pipe.transformer.config
        more = flux_conditioning(config, prompt) if "pooled_projection_dim" in config else {}
        denoiser.prepare({"prompt_embeds": [prompt]} | more, torch.tensor([TIMESTEP]))
        return lambda: denoiser(latents, 0)
