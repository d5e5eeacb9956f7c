"""Images a second through the Python API, the HTTP server and a batch job, all on one pipeline.

    python -m benchmarks.serving [--images 10] [--json PATH]

On a GPU: full-size random SDXL, 1024x1024, 30 steps, a negative prompt. Without one, a tiny model tries the
script. The server and the job are timed from the first request to the last PNG received or on the disk.
The clients run in a process of their own, as real ones do. With few images, p99 is close to the slowest.
"""

import argparse
import base64
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np

PROMPT, NEGATIVE = "a lighthouse at dusk", "blurry, low quality"
LORAS = 4


def ask(url, bodies, clients):
    """The seconds for all of these requests, and for each. A client has one request open at a time."""

    def timed(body):
        start = time.perf_counter()
        answer = http.post("/v1/images/generations", json=body).raise_for_status().json()
        assert base64.b64decode(answer["data"][0]["b64_json"]).startswith(b"\x89PNG")
        return time.perf_counter() - start

    with (
        httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(clients) as pool,
    ):
        start = time.perf_counter()
        latencies = list(pool.map(timed, bodies))
        return time.perf_counter() - start, latencies


class Table:
    def __init__(self, path, facts):
        self.path, self.results = path, facts | {"rows": []}
        print(", ".join(map(str, facts.values())))
        print(
            f"{'':46}{'images':>7}{'a second':>10}{'of Python':>11}{'median, ms':>12}{'p99, ms':>9}",
            flush=True,
        )

    def add(self, name, images, seconds, latencies=(), **more):
        rows, rate = self.results["rows"], images / seconds
        row = {"name": name, "images": images, "images_per_second": rate, **more}
        row["share"] = rate / rows[0]["images_per_second"] if rows else 1.0
        line = f"{name:46}{images:7}{rate:10.3f}{row['share']:11.1%}"
        if latencies:
            row["median_ms"], row["p99_ms"] = (1e3 * np.percentile(latencies, (50, 99))).tolist()
            line += f"{row['median_ms']:12.0f}{row['p99_ms']:9.0f}"
        rows.append(row)
        print(line, *(f" {key} {value:.3g}" for key, value in more.items()), flush=True)
        if self.path:
            self.path.write_text(json.dumps(self.results, indent=2))


def time_python(pipe, settings, count, table):
    import torch

    width, height = settings.dimensions
    call = partial(
        pipe, negative_prompt=NEGATIVE, width=width, height=height, num_inference_steps=settings.steps
    )
    latencies = []
    for seed in range(2 + count):
        start = time.perf_counter()
        call(f"{PROMPT} {seed}", generator=torch.Generator().manual_seed(seed))
        latencies.append(time.perf_counter() - start)
    table.add("Python API", count, sum(latencies[2:]), latencies[2:])


def time_job(pipe, model, settings, count, table, folder):
    from accel_diffusion.serving.job import draw_tasks, run_job, start_worker

    (folder / "prompts.txt").write_text("".join(f"{PROMPT} {i}\n" for i in range(count)))
    with start_worker(pipe, model, max_batch=1) as worker:
        start = time.perf_counter()
        summary = run_job(
            folder / "prompts.txt", folder / "out", model, settings, partial(draw_tasks, worker)
        )
        seconds = time.perf_counter() - start
    assert summary == (count, 0, 0), summary
    table.add("Batch job", count, seconds)


def time_server(pipe, model, settings, count, table, clients):
    from accel_diffusion.serving.server import listening
    from accel_diffusion.serving.service import ServerOptions, Service

    service = Service(ServerOptions(model, settings, port=0))
    sample = service.metrics.registry.get_sample_value

    def measure(name, count, at_once, loras=False):
        bodies = [{"prompt": f"{PROMPT} {i}", "seed": i} for i in range(count)]
        for i, body in enumerate(bodies if loras else ()):  # no two alike, so that each needs its own merge
            body["loras"] = {f"lora-{i % LORAS}": 0.8 + i / 1000}
        calls = sample("accel_diffusion_batch_size_count")
        seconds, latencies = clients.submit(ask, url, bodies, at_once).result()
        calls = sample("accel_diffusion_batch_size_count") - calls
        table.add(name, count, seconds, latencies, mean_batch=count / calls)

    with listening(service) as url:
        service.start(pipe)
        measure("Server, 4 clients, trying batch sizes", 6, 4)
        measure("Server, 4 clients", count, 4)
        measure("Server, 1 client", count // 2, 1)
        measure("Server, 1 client, each LoRA's first use", LORAS, 1, loras=True)
        measure("Server, 4 clients, another LoRA each", count - count % LORAS, 4, loras=True)
        measure("Server, 1 client, another LoRA each", LORAS, 1, loras=True)


def main(arguments=None):
    # Imported here, so that the clients' process does not import torch.
    import torch

    from accel_diffusion import AcceleratedSDXLPipeline
    from accel_diffusion.serving.model import ModelOptions
    from accel_diffusion.serving.settings import Settings
    from benchmarks.lora import write_lora
    from benchmarks.random_models import FULL, TINY, random_pipeline
    from benchmarks.timing import CUDA, DEVICE, HALF

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10, help="for each throughput; at least 4")
    parser.add_argument("--size", default="1024x1024" if CUDA else "64x64")
    parser.add_argument("--steps", type=int, default=30 if CUDA else 2)
    parser.add_argument("--backend", default="auto" if CUDA else "torch")
    parser.add_argument("--precision", choices=["fp8"])
    parser.add_argument("--json", type=Path)
    options = parser.parse_args(arguments)
    settings = Settings(negative_prompt=NEGATIVE, size=options.size, steps=options.steps)

    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawn) as clients:
        clients.submit(int)  # starts the process while the model is made
        model = ModelOptions("random-sdxl", lora_dir=(folder := Path(name)))
        theirs = random_pipeline(FULL if CUDA else TINY, device=DEVICE, dtype=HALF)
        for seed in range(LORAS):
            write_lora(theirs, folder / f"lora-{seed}.safetensors", 32 if CUDA else 2, seed)
        load = {"backend": options.backend, "precision": options.precision, "progress": False}
        with AcceleratedSDXLPipeline.from_pipe(theirs, device=DEVICE, **load) as pipe:
            del theirs
            facts = {
                "device": torch.cuda.get_device_name() if CUDA else "CPU",
                "backend": pipe.builder.backend,
            }
            table = Table(options.json, facts | {"size": settings.size, "steps": settings.steps})
            time_python(pipe, settings, options.images // 2, table)
            time_job(pipe, model, settings, options.images, table, folder)
            time_server(pipe, model, settings, options.images, table, clients)


if __name__ == "__main__":
    main()
