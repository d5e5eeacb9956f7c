import gc
import os
import shutil
import weakref
from concurrent.futures import CancelledError
from dataclasses import replace

import pytest
import torch

from accel_diffusion.errors import InputError, ModelError, OutOfMemoryError
from accel_diffusion.serving import loras
from accel_diffusion.serving.pace import Pace
from accel_diffusion.serving.renderer import Renderer
from accel_diffusion.serving.worker import Worker
from tests.serving.support import QUICK, difference, wait_until


@pytest.fixture
def renderer(pipe, tiny):
    return Renderer(pipe, tiny)


def draw_together(renderer, requests):
    """Queue everything behind a first image, on a worker that believes that batches pay."""
    sizes = []
    with Worker(renderer, max_batch=4) as worker:
        worker.pace.choose = lambda settings, available: available
        worker.on_batch = lambda size, seconds: sizes.append(size)
        series = [renderer.complete(QUICK.replace(**values)) for values in requests]
        orders = worker.submit(series, lambda image, text: image)
    return orders, sizes, worker


def test_only_compatible_orders_share_a_batch_and_each_keeps_its_seed(renderer, alone):
    alike = [{"prompt": f"cat {i}", "seed": i, "sampler": "euler-a"} for i in range(3)]
    changes = {"negative_prompt": "fog"}, {"loras": "ink"}, {"prompt": "red " * 90}, {"guidance": 2}
    requests = [alike[0], *(alike[0] | change for change in changes), *alike[1:]]
    orders, sizes, _ = draw_together(renderer, requests)
    assert sizes == [3, 1, 1, 1, 1]
    assert (
        max(difference(order.result(), alone(**one)) for order, one in zip(orders, requests, strict=True))
        <= 1
    )


def test_the_next_image_is_drawn_while_one_is_encoded(renderer):
    drawn = []

    def encode(image, text):
        wait_until(lambda: len(drawn) == 2, 30)
        return b"done"

    with Worker(renderer) as worker:
        worker.on_batch = lambda size, seconds: drawn.append(size)
        orders = worker.submit(QUICK.series(2), encode)
    assert [order.result() for order in orders] == [b"done", b"done"]


def test_a_bad_order_does_not_fail_its_batch(renderer, monkeypatch):
    render, held = renderer.render, []

    def failing(batch, wanted):
        tensor = torch.ones(1)
        held.append(weakref.ref(tensor))
        if any(settings.seed == 1 for settings in batch):
            raise InputError("Bad.")
        return render(batch, wanted)

    monkeypatch.setattr(renderer, "render", failing)
    orders, _, _ = draw_together(renderer, [{"seed": i} for i in range(3)])
    assert [type(order.exception()) for order in orders] == [type(None), InputError, type(None)]
    gc.collect()
    assert not any(tensor() is not None for tensor in held)  # the error keeps no tensor alive


def test_a_batch_that_does_not_fit_is_split_and_not_tried_again(renderer, monkeypatch):
    render = renderer.render

    def cramped(batch, wanted):
        if len(batch) > 1:
            raise OutOfMemoryError("Too large.")
        return render(batch, wanted)

    monkeypatch.setattr(renderer, "render", cramped)
    orders, sizes, worker = draw_together(renderer, [{"seed": 0}, {"seed": 1}])
    assert sizes == [1, 1] and not any(order.exception() for order in orders)
    assert Pace.choose(worker.pace, orders[0].settings, 4) == 1


def test_cancelling_stops_an_image_under_way(renderer, monkeypatch):
    steps, render = [], renderer.render
    monkeypatch.setattr(
        renderer, "render", lambda batch, wanted: render(batch, lambda: steps.append(1) or wanted())
    )
    with Worker(renderer) as worker:
        [order] = worker.submit([QUICK.replace(steps=999)], lambda image, text: image)
        wait_until(lambda: steps)
        assert order.cancel() and worker.unfinished == 0
    assert len(steps) < 999
    with pytest.raises(CancelledError):
        order.result()


@pytest.mark.parametrize(
    ("seconds_an_image", "expected"),
    [({1: 1, 2: 0.6, 4: 0.4, 8: 0.3}, 8), ({1: 1, 2: 0.6, 4: 0.59}, 2), ({1: 1, 2: 0.98}, 1)],
)
def test_the_pace_settles_on_the_largest_batch_that_pays(seconds_an_image, expected):
    pace, tried = Pace(), []
    for _ in range(10):
        size = pace.choose(QUICK, 9)
        pace.record(QUICK, size, size * seconds_an_image[size] + (0 if size in tried else 5))  # a capture
        tried.append(size)
    assert tried[-1] == expected
    assert pace.choose(QUICK, 3) == min(expected, 2)
    assert pace.choose(QUICK.replace(size="64x64"), 9) == 1


def test_the_lora_folder_follows_its_files_and_bounds_what_is_loaded(tiny, alone, tmp_path, monkeypatch):
    monkeypatch.setattr(loras, "MAX_LOADED", 2)
    model = replace(tiny, lora_dir=shutil.copytree(tiny.lora_dir, tmp_path / "loras"))
    renderer = Renderer(model.load(progress=False), model)
    expected = {name: alone(seed=1, loras=name) for name in ("ink", "clay", "neon")}
    assert difference(expected["ink"], expected["clay"]) > 8

    def draw(name):
        return renderer.render([QUICK.replace(seed=1, loras=name)])[0]

    assert [difference(draw(name), expected[name]) for name in (*expected, "ink")] == [0] * 4
    assert set(renderer.pipe.get_list_adapters()["unet"]) == {"neon", "ink"}
    shutil.copy(model.lora_dir / "clay.safetensors", model.lora_dir / "ink.safetensors")
    os.utime(model.lora_dir / "ink.safetensors", (1, 1))
    assert difference(draw("ink"), expected["clay"]) == 0
    (model.lora_dir / "page.safetensors").write_text("<!DOCTYPE html><html></html>")
    with pytest.raises(ModelError, match=r"page\.safetensors") as refusal:
        draw("page")
    assert str(tmp_path) not in str(refusal.value)
