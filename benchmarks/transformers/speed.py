"""Prompt to 8-bit image beside diffusers under torch.compile, and the time of one step."""

import statistics
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from accel_diffusion.ops.kernels.gpu import Gpu

from ..timing import CUDA, kernel_times, median_ms, seconds, sustained_ms
from .subjects import PROMPT, Subject, sized, stop

LONG = 1.5  # seconds. A request that takes longer is timed once
CLIFF_STEPS = 8  # at most. At their own steps, the many-step models' cliffs take minutes each
KERNELS = 14  # the slowest of each engine
CLIFFS = {
    "512": {"width": 512, "height": 512},
    "832x1216": {"width": 832, "height": 1216},
    "1536": {"width": 1536, "height": 1536},
    "2048": {"width": 2048, "height": 2048},
    "batch": {"num_images_per_prompt": 4},
    "long-prompt": {"prompt": " ".join([PROMPT] * 100)},
    "guidance": {"guided": True},
    "edit": {"image": True},  # pictures of the result's size
}


def cliff(case, setting):
    request = dict(CLIFFS[case])
    if "image" in request:
        shape = setting.references, *sized(1024, 1024).values(), 3
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        request["image"] = list(map(Image.fromarray, pixels))
    return request


def with_peer(job):
    subject = Subject(job.family, job.warming)
    subject.autotuned = job.part != "cliffs"  # cuDNN's search takes seconds for each size
    if job.part == "cliffs":  # or two copies of the weights leave the peer no room to decode 2048x2048
        subject.share_blocks()
    if job.peer:
        subject.compile_peer(job.dynamic)
        if job.warming and job.part == "headline":  # first, while another process may compile our kernels
            subject.draw(subject.theirs)
    return subject


def peer_runs(job, draw):
    """Whether there is a peer to time. This compiles it, and if that fails, we are still timed."""
    if job.peer:
        with job.results.attempt(f"{job.name} peer"):
            draw(steps=2)  # Qwen-Image's first is unlike the rest
            return True
    return False


def race(job, subject, ours, **request):
    """The two take turns, so that they meet the same temperatures. One step first loads and captures."""
    own, peer = (partial(subject.draw, pipe, **request) for pipe in (ours, subject.theirs))
    has_peer, rounds = peer_runs(job, peer), []
    own(callback_on_step_end=stop)
    while len(rounds) < job.rounds and not (rounds and rounds[0]["ms"] > 1e3 * LONG):
        taken = {"peer ms": 1e3 * seconds(peer)} if has_peer else {}
        with ours.timed() as stages:
            taken = {"ms": 1e3 * seconds(own)} | taken
        rounds.append(taken | {f"{stage} ms": ms for stage, ms in stages.items()})
    row = {name: statistics.median(taken[name] for taken in rounds) for name in rounds[0]}
    return row | ({"x compile": row["peer ms"] / row["ms"]} if has_peer else {}) | {"runs": len(rounds)}


def headline(job):
    """1024x1024, at the model's own number of steps. A prompt of a new length may have to be captured."""
    subject = with_peer(job)
    steps, published = subject.setting.steps, subject.setting.published_steps
    for precision in job.precisions:
        with job.attempt(precision), subject.ours(precision) as ours:
            job.add({"case": precision, "steps": steps} | race(job, subject, ours))
            if published != steps:
                draw = partial(subject.draw, ours, steps=published)
                job.add({"case": precision, "steps": published, "ms": median_ms(draw, job.rounds)})
            if precision == job.precisions[-1]:
                draw = partial(subject.draw, ours, prompt=f"{subject.setting.prompt} red")
                job.add({"case": f"{precision}, a new length", "steps": steps, "ms": 1e3 * seconds(draw)})


def cliffs(job):
    """Other sizes and requests, in the first of the precisions."""
    subject = with_peer(job)
    with subject.ours(job.precisions[0]) as ours:
        for case in job.cases:
            request = cliff(case, subject.setting) | {
                "steps": job.steps or min(subject.setting.steps, CLIFF_STEPS)
            }
            guides = subject.setting.guidance or subject.setting.true_cfg
            if ("image" in request and not ours.model.edits) or ("guided" in request and not guides):
                continue
            with job.attempt(case):
                row = {"case": case, "precision": job.precisions[0], "steps": request["steps"]}
                job.add(row | race(job, subject, ours, **request) | {"dynamic peer": job.dynamic})


def torchao(job):
    """One step in FP8, beside compiled blocks with torchao's FP8 and a scale for each row."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    def in_block(module, name):
        large = isinstance(module, torch.nn.Linear) and min(module.weight.shape) > 256
        return large and name.split(".")[0].endswith(("layers", "refiner", "blocks"))

    subject = Subject(job.family, job.warming)
    inputs = subject.step_inputs()
    with subject.ours("fp8") as ours:
        our_step = subject.our_step(ours, *inputs)  # which copies the weights, before they are changed
        config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow())
        quantize_(subject.theirs.transformer, config, filter_fn=in_block)
        subject.theirs.transformer.compile_repeated_blocks(dynamic=False)
        their_step = subject.their_step(*inputs)
        their_step()
        our_ms, their_ms = sustained_ms(our_step, their_step)
    job.add({"case": "one step", "ms": our_ms, "peer ms": their_ms, "x torchao": their_ms / our_ms})


def profile(job):
    """Each kernel's share of one step, and of the text encoder."""
    subject = Subject(job.family, job.warming)
    inputs = subject.step_inputs()
    for precision in job.precisions:
        with job.attempt(precision), subject.ours(precision) as ours:
            works = {"transformer": subject.our_step(ours, *inputs)}
            if precision == job.precisions[0]:
                tokens = ours.model.tokenize(subject.setting.prompt, given := ours.model.arguments())
                works[getattr(tokens, "encoder", "text_encoder")] = partial(ours.model.embed, tokens, given)
            for name, work in works.items():
                case = {"case": precision, "engine": name}
                job.add(case | {"ms": sustained_ms(work)[0]})
                for kernel, launches, ms in _kernels(ours.engines[name], work) if CUDA else ():
                    job.add(case | {"ms": ms, "launches": launches, "kernel": kernel[:70]})


def _kernels(engine, work):
    if engine.graphs:
        engine.graphs.clear()
    with patch.object(Gpu, "overlaps_launches", False):  # or each kernel's time includes its wait
        work()
        return kernel_times(work)[:KERNELS]
