"""Each workflow's error in one step, and its time beside diffusers: `python -m benchmarks.workflows`.

On a GPU the models are full-size and random. On a CPU they are tiny, which only shows that this script runs.
"""

import argparse
import dataclasses
import gc
import json
import traceback
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import diffusers
import numpy as np
import torch
from diffusers import EulerDiscreteScheduler
from PIL import Image

from accel_diffusion import AcceleratedSDPipeline, AcceleratedSDXLPipeline, EngineBuilder
from accel_diffusion.weights.checkpoint import Checkpoint
from accel_diffusion.weights.component import Component

from . import workflow_models as models
from .peers import as_graph
from .random_models import FULL, SDXL_SCHEDULER, TINY, random_pipeline
from .timing import CUDA, DEVICE, HALF, median_ms

PROMPTS = {"prompt": "a red circle on a blue background", "negative_prompt": "blurry", "guidance_scale": 5.0}


class Workflows:
    """Each public method gives diffusers' pipeline, ours, and the arguments. All share an SDXL and a slab."""

    def __init__(self, backend):
        self.configs, self.size = (FULL, 1024) if CUDA else (TINY, 64)
        self.builder = EngineBuilder(backend, DEVICE, dtype=HALF, progress=False)
        self.base = random_pipeline(self.configs, device=DEVICE, dtype=HALF)
        self.checkpoint = Checkpoint.from_pipe(self.base)

    def controlnet(self):
        net = models.random_controlnet(self.base, self.configs["unet"])
        theirs = models.for_task(self.base, "ControlNet", controlnet=net)
        return theirs, self._ours([Component.from_module(net)]), {"control_image": self._picture}

    def img2img(self):
        return models.for_task(self.base, "Img2Img"), self._ours(), {"image": self._picture, "strength": 0.5}

    def inpaint(self):
        return models.for_task(self.base, "Inpaint"), self._ours(), self._painting

    def ip_adapter(self):
        vision = models.FULL_VISION if CUDA else models.TINY_VISION
        unet = models.random_unet(
            self.base, self.configs["unet"], seed=0
        )  # the base's again: loading changes it
        theirs = models.for_task(self.base, unet=unet, **models.random_image_encoder(self.base, vision))
        adapter, ours = models.random_ip_adapter(unet, vision), self._ours()
        theirs.load_ip_adapter(adapter, "", "", image_encoder_folder=None)
        ours.load_ip_adapter(adapter, image_encoder=theirs.image_encoder)
        return theirs, ours, {"ip_adapter_image": self._picture}

    def sd15(self):
        theirs = models.random_sd_pipeline(
            models.FULL_SD if CUDA else models.TINY_SD, device=DEVICE, dtype=HALF
        )
        return theirs, AcceleratedSDPipeline(Checkpoint.from_pipe(theirs), self.builder), {}

    def refiner(self):
        theirs = models.random_refiner(self.base, models.FULL_REFINER if CUDA else models.TINY_REFINER)
        shared = {name: self.checkpoint.components[name] for name in ("vae", "text_encoder_2")}
        parts = {
            "components": shared | {"unet": Component.from_module(theirs.unet)},
            "config": dict(theirs.config),
        }
        checkpoint = dataclasses.replace(self.checkpoint, family="sdxl-refiner", **parts)
        arguments = {"image": fixed((1, 4, self.size // 8, self.size // 8)), "denoising_start": 0.5}
        return theirs, AcceleratedSDXLPipeline(checkpoint, self.builder), arguments

    def tiny_vae(self):
        vae = models.random_tiny_vae(self.base)
        return models.for_task(self.base, vae=vae), self._ours(vae=vae), {}

    def inpaint_9_channels(self):
        unet = models.random_unet(self.base, self.configs["unet"] | {"in_channels": 9})
        return models.for_task(self.base, "Inpaint", unet=unet), self._ours(unet=unet), self._painting

    def _ours(self, controlnets=(), **modules):
        parts = self.checkpoint.components | {name: Component.from_module(m) for name, m in modules.items()}
        return AcceleratedSDXLPipeline(
            dataclasses.replace(self.checkpoint, components=parts), self.builder, controlnets
        )

    @cached_property
    def _picture(self):
        coarse = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
        return Image.fromarray(coarse).resize((self.size, self.size))

    @cached_property
    def _painting(self):
        mask = Image.linear_gradient("L").resize(self._picture.size)
        return {"image": self._picture, "mask_image": mask, "strength": 1.0}


NAMES = [name for name in vars(Workflows) if not name.startswith("_")]


def fixed(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).half().to(DEVICE, HALF)


def one_step(pipe, arguments, decoded):
    """The guided noise that `pipe` predicts for fixed latents at timestep 499; or their `decoded` picture."""
    seen = []

    def pinned(x):
        return fixed((1, *x.shape[1:])).to(x).expand_as(x).contiguous()

    class Probe(EulerDiscreteScheduler):
        def scale_model_input(self, sample, timestep):
            return pinned(sample)

        def step(self, model_output, timestep, sample, return_dict):
            seen.append(model_output)
            return (pinned(sample),)

    def pin_masked_picture(pipe, step, timestep, tensors):
        return {name: pinned(x) for name, x in tensors.items()}

    nine = "mask_image" in arguments and (
        pipe.traits.inpainting if hasattr(pipe, "traits") else pipe.unet.config.in_channels == 9
    )
    probing = {
        "num_inference_steps": 2,
        "output_type": "pt" if decoded else "latent",
        "callback_on_step_end": pin_masked_picture,
    }
    probing["callback_on_step_end_tensor_inputs"] = ["masked_image_latents"] * nine
    scheduler, pipe.scheduler = pipe.scheduler, Probe(**SDXL_SCHEDULER | {"timestep_spacing": "trailing"})
    try:
        images = pipe(**arguments | probing).images
    finally:
        pipe.scheduler = scheduler
    return (images if decoded else seen[-1]).double()


@contextmanager
def in_float32(pipe):
    """FP16 holds the random parameters exactly, so nothing is lost on the way back."""
    modules = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    try:
        for module in modules:
            torch.nn.Module.to(module, torch.float32)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
    finally:
        for module in modules:
            torch.nn.Module.to(module, HALF)


@contextmanager
def in_graphs(pipe):
    """The UNet and the ControlNet each replay as a CUDA graph."""
    modules = [pipe.components[name] for name in ("unet", "controlnet") if name in pipe.components]
    for module in modules:
        module.forward = as_graph(module.forward)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def measure(name, theirs, ours, arguments, steps):
    ours.set_progress_bar_config(disable=True)
    arguments = PROMPTS | arguments | {"num_inference_steps": steps}
    their_arguments = {"image" if key == "control_image" else key: value for key, value in arguments.items()}
    decoded = name == "tiny_vae"
    with in_float32(theirs):
        exact = one_step(theirs, their_arguments, decoded)
    row = {"workflow": name}
    for key, pipe, given in (("diffusers_error", theirs, their_arguments), ("our_error", ours, arguments)):
        row[key] = ((one_step(pipe, given, decoded) - exact).norm() / exact.norm()).item()

    row["our_ms"] = median_ms(lambda: ours(**arguments), runs=2)
    with in_graphs(theirs):
        theirs(**their_arguments | {"num_inference_steps": 2})  # captures, and warms the VAE up
        row["graph_ms"] = median_ms(lambda: theirs(**their_arguments), runs=1, warm_ups=0)
    theirs(**their_arguments | {"num_inference_steps": 2, "output_type": "latent"})  # refills the allocator
    row["eager_ms"] = median_ms(lambda: theirs(**their_arguments), runs=1, warm_ups=0)
    return row


def describe(row):
    error, ours = row["our_error"], row["our_ms"]
    ratio = f"{error / row['diffusers_error']:.2f}x" if row["diffusers_error"] else "exact"
    peers = " | ".join(f"{row[key]:.0f} ({row[key] / ours:.2f}x)" for key in ("graph_ms", "eager_ms"))
    return (
        f"| {row['workflow']} | {error:.5f} | {row['diffusers_error']:.5f} ({ratio}) | {ours:.0f} | {peers} |"
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--steps", type=int, default=20 if CUDA else 2)
    parser.add_argument("--backend", default="auto" if CUDA else "torch")
    parser.add_argument("--json", type=Path, help="also write the rows here, after each workflow")
    options = parser.parse_args(argv)

    diffusers.utils.logging.set_verbosity_error()
    workflows, rows = Workflows(options.backend), []
    print(f"{workflows.builder.backend} on {DEVICE}, {workflows.size} px, {options.steps} steps")
    print("| Workflow | Our error | diffusers' error | Ours, ms | Eager in a graph, ms | Eager, ms |")
    print("|---" * 6 + "|", flush=True)
    for name in options.only:
        try:
            rows.append(measure(name, *getattr(workflows, name)(), options.steps))
            print(describe(rows[-1]), flush=True)
        except Exception:
            rows.append({"workflow": name, "failure": traceback.format_exc()})
            print(f"{name} failed: {rows[-1]['failure']}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))
        gc.collect()
    return rows


if __name__ == "__main__":
    raise SystemExit(any("failure" in row for row in main()))
