import shutil
from importlib.util import find_spec

import pytest
import torch

from accel_diffusion.engines.backends import why_not
from accel_diffusion.engines.builder import EngineBuilder
from accel_diffusion.engines.cache import EngineCache
from tests.engines import standin


def _on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


STANDINS = ["standin", "standin-rtx", _on_gpu("standin-cuda"), _on_gpu("standin-rtx-cuda")]
REAL_TENSORRT = [_on_gpu("tensorrt-cuda"), _on_gpu("tensorrt-rtx-cuda")]


class Rig:
    """A backend on a device, from a name such as `standin-rtx-cuda`, and an engine folder of its own."""

    def __init__(self, name, monkeypatch, folder):
        self.device = torch.device("cuda", 0) if name.endswith("-cuda") else torch.device("cpu")
        self.backend, self.folder, self.state, self._builders = name.removesuffix("-cuda"), folder, None, []
        if name.startswith("standin"):
            self.backend, self.state = "tensorrt", standin.install(monkeypatch, self.device, "rtx" in name)
        if reason := why_not(self.backend, self.device):
            pytest.skip(reason)
        # On the CPU the stand-in shares the FP32 exports of ONNX Runtime.
        self.dtype = torch.float32 if self.device.type == "cpu" else torch.float16

    def builder(self, *submodels, **options):
        """Its cache starts with no plans, and with the exports of `submodels`, which all tests share."""
        options = {"backend": self.backend, "dtype": self.dtype, "progress": False} | options
        if self.backend not in ("torch", "triton"):
            if not find_spec("onnxscript"):
                pytest.skip("needs onnxscript")
            shared = EngineBuilder(device=self.device, **options)
            self.folder.mkdir(exist_ok=True)
            for path in (stage(one) for one in submodels for stage in (shared.export, shared.optimize)):
                for file in (path, path.with_suffix(".manifest")):
                    shutil.copy(file, self.folder)
        self._builders.append(EngineBuilder(device=self.device, engine_dir=self.folder, **options))
        return self._builders[-1]

    def load(self, submodel, **options):
        return self.builder(submodel, **options).load(submodel)

    def stages(self):
        return sorted(entry.stage for entry in EngineCache(self.folder).entries())

    def close(self):
        for builder in self._builders:
            builder.close()


def _rig_fixture(name, rigs):
    @pytest.fixture(name=name, params=rigs)
    def rig(request, monkeypatch, tmp_path):
        made = Rig(request.param, monkeypatch, tmp_path / "engines")
        yield made
        made.close()

    return rig


OTHERS = ["torch", "onnxruntime", _on_gpu("torch-cuda"), _on_gpu("triton-cuda")]
rig = _rig_fixture("rig", [*OTHERS, *STANDINS, *REAL_TENSORRT])
any_tensorrt = _rig_fixture("any_tensorrt", [*STANDINS, *REAL_TENSORRT])
fake = _rig_fixture("fake", ["standin"])
fake_rtx = _rig_fixture("fake_rtx", ["standin-rtx"])
fake_on_gpu = _rig_fixture("fake_on_gpu", [_on_gpu("standin-cuda")])
ort = _rig_fixture("ort", ["onnxruntime"])
