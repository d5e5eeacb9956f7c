"""What the weights cost: the time to switch LoRAs, and the GPU's memory in low-memory mode."""

import gc
import itertools
import re
from dataclasses import replace
from functools import partial

import torch

from accel_diffusion.weights.component import Component

from ..startup import GIB, peak_gib
from ..timing import CUDA, DEVICE, median_ms, seconds
from .speed import CLIFF_STEPS, cliff
from .subjects import BRAIN, Subject, stop

RANK = 32
IN_A_BLOCK = re.compile(r"(layers|\w+_refiner|\w*_blocks(\.[a-z_]+)?)\.\d+\.")


def random_lora(transformer, seed):
    """In diffusers' names, on every linear of every block."""
    generator, tensors = torch.Generator(DEVICE).manual_seed(seed), {}
    for name, module in transformer.named_modules():
        if isinstance(module, torch.nn.Linear) and IN_A_BLOCK.match(name):
            for side, shape in {"A": (RANK, module.in_features), "B": (module.out_features, RANK)}.items():
                values = 0.02 * torch.randn(shape, generator=generator, device=DEVICE)
                tensors[f"transformer.{name}.lora_{side}.weight"] = values.to("cpu", BRAIN)
    return tensors


def lora(job):
    subject = Subject(job.family, job.warming)
    subject.share_blocks()  # which leaves room for our pristine copy
    loras = {name: random_lora(subject.theirs.transformer, seed) for seed, name in enumerate("ab")}
    for precision in job.precisions:
        with job.attempt(precision), subject.ours(precision) as ours:
            draw = partial(subject.draw, ours, steps=1, output_type="latent")
            images = {None: draw()}
            for name, tensors in loras.items():
                ours.load_lora_weights(tensors, name)
                images[name] = draw()
            turns = itertools.cycle("ab")
            switch = median_ms(lambda ours=ours, turns=turns: ours.set_adapters(next(turns)), 2 * job.rounds)
            ours.set_adapters("a")
            same = torch.equal(draw(), images["a"]) and not torch.equal(images["a"], images["b"])
            ours.disable_lora()
            row = {"case": precision, "matrices": len(loras["a"]) // 2, "switch ms": switch}
            job.add(
                row | {"A, B, A same bits": same, "none again same bits": torch.equal(draw(), images[None])}
            )


def memory(job):
    """The peak holds all that the driver says the process has. It needs a process of its own."""
    subject = Subject(job.family)
    subject.share_blocks()
    parts = {name: _on_host(component) for name, component in subject.checkpoint.components.items()}
    subject.checkpoint, subject.theirs = replace(subject.checkpoint, components=parts), None
    for precision in job.precisions:
        gc.collect()
        if CUDA:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        with job.attempt(precision), subject.ours(precision, low_memory=CUDA) as ours:
            for name in sorted(ours.submodels.keys() - {"vae_encoder"}):
                _ = ours.engines[name]
            loading = {"peak of loading GiB": peak_gib()} if CUDA else {}
            edit = cliff("edit", subject.setting) | {"steps": min(subject.setting.steps, CLIFF_STEPS)}
            for case, request in ({"": {}} | ({", edit": edit} if ours.model.edits else {})).items():
                draw = partial(subject.draw, ours, **request)
                draw(callback_on_step_end=stop)
                row = {
                    "case": f"{precision}, low_memory{case}",
                    "steps": request.get("steps", subject.setting.steps),
                }
                row |= {"ms": 1e3 * seconds(draw)} | loading
                if CUDA:
                    row |= {"peak GiB": peak_gib(), "reserved GiB": torch.cuda.max_memory_reserved() / GIB}
                job.add(row)


def _on_host(component):
    """What blocks share is copied once, which is quick and takes the same room on the GPU."""
    copies = {x.data_ptr(): x for x in component.parameters.values()}
    copies = {address: x.cpu() for address, x in copies.items()}
    return Component(
        component.config, {name: copies[x.data_ptr()] for name, x in component.parameters.items()}
    )
