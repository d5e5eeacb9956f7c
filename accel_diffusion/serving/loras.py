"""A folder of LoRAs that settings choose from by name."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ModelError
from .settings import MAX_LORAS, SettingError

MAX_LOADED = 2 * MAX_LORAS


class LoraFolder:
    """A name is only ever looked up in the folder's listing, never joined to a path."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._files: dict[str, Path] = {}
        self._loaded: OrderedDict[str, tuple[int, int]] = OrderedDict()

    def names(self) -> list[str]:
        files = self.folder.glob("[!.]*.safetensors") if self.folder else ()
        self._files = {file.stem: file for file in files if file.is_file()}
        return sorted(self._files)

    def find(self, name: str) -> Path:
        if (file := self._files.get(name)) and file.is_file():
            return file
        if name in self.names():
            return self._files[name]
        remedy = "Give the name of a file in --lora-dir, without .safetensors."
        if not self.folder:
            remedy = "LoRAs are chosen by name from --lora-dir, which was not given."
        raise SettingError(f"There is no LoRA named {name[:80]!r}. {remedy}", "loras")

    def load(self, pipe: Any, strengths: Mapping[str, float]) -> None:
        """Have these adapters in the pipeline as their files now are, dropping the least recently used."""
        for name in strengths:
            file = self.find(name)
            stamp = file.stat().st_mtime_ns, file.stat().st_size
            if self._loaded.get(name) != stamp:
                stale = any(name in names for names in pipe.get_list_adapters().values())
                try:
                    pipe.load_lora_weights(file, adapter_name=name, hotswap=stale, activate=False)
                except ModelError as error:  # a client may read this, and need not learn our paths
                    raise ModelError(str(error).replace(str(file), file.name)) from None
                self._loaded[name] = stamp
            self._loaded.move_to_end(name)
        while len(self._loaded) > MAX_LOADED:
            pipe.delete_adapters(self._loaded.popitem(last=False)[0])
