"""Work for other processes, which start from a server that has already imported the libraries."""

import logging
import multiprocessing

import pytest
import torch

from accel_diffusion import AcceleratedSDXLPipeline, EngineBuilder
from tests.engines import standin
from tests.engines.models import feeds_for, toy

PROMPT = "a red circle on a blue background"


def compute(subject, backend, folder):
    """The demo's picture or the toy's output, and the build stages that ran."""
    stages, log, handler = [], logging.getLogger("accel_diffusion.engines.progress"), logging.Handler()
    handler.emit = lambda record: stages.append(record.getMessage())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "handlers", [handler])
        patch.setattr(log, "isEnabledFor", lambda _: True)
        if backend.startswith("tensorrt"):
            standin.install(patch, rtx=backend == "tensorrt-rtx")
        options = {"device": "cpu", "dtype": torch.float32, "engine_dir": folder, "progress": False}
        if subject == "toy":
            with EngineBuilder(backend, **options) as builder:
                return builder.load(toy())(**feeds_for(toy()))["noise"].numpy(), stages
        with AcceleratedSDXLPipeline.from_pretrained(subject, backend=backend, **options) as pipe:
            generator = torch.Generator().manual_seed(0)
            return pipe(PROMPT, num_inference_steps=8, generator=generator).images[0], stages


def processes():
    context = multiprocessing.get_context("forkserver")
    exporter = [f"accel_diffusion.engines.onnx.{module}" for module in ("export", "optimize")]
    context.set_forkserver_preload([__name__, *exporter, "torch.onnx._internal.exporter._compat"])
    return context
