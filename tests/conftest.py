import gc
import os

import pytest
import torch

from tests.ops.interpreter import mend_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported
    mend_interpreter()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_finish():
    """Garbage collection would walk every imported module again and again: a tenth of the suite's time."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def engine_dir(tmp_path_factory):
    """The default caches, shared by all workers of one run so that each graph is exported once."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    return os.environ.setdefault("ACCEL_DIFFUSION_ENGINE_DIR", str(root / "engines"))


@pytest.fixture(scope="session")
def flan_t5():
    """Downloads the one published model that the tests use. Without a network, they skip."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("google/flan-t5-small", allow_patterns=["*.json", "*.model", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"google/flan-t5-small cannot be downloaded: {error}")
