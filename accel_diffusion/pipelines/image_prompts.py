"""IP-Adapter: pictures as prompts. Their keys and values are computed once a request, like the text's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..engines.builder import EngineBuilder
from ..errors import InputError
from ..weights.checkpoint import Checkpoint
from .arguments import IMAGE_PROMPTS
from .companions import library_model
from .images import open_image
from .ip_adapter import Adapter, load_encoder, read_adapter
from .request import Request
from .transfers import upload


class ImagePromptMixin:
    """diffusers' IP-Adapter methods. A request with no image prompt runs without the adapters."""

    checkpoint: Checkpoint
    builder: EngineBuilder
    lock: Any
    _check_open: Callable[[], None]
    _ip_adapters: tuple[Adapter, ...] = ()
    _ip_revision = 0  # of the scales

    def load_ip_adapter(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        subfolder: str | list[str] | None = None,
        weight_name: str | list[str] | None = None,
        image_encoder_folder: str | None = "image_encoder",
        image_encoder: Any = None,
        **hub: Any,
    ) -> None:
        """A file, folder, Hub id or state dict, or a list of them, in place of any that are loaded.

        image_encoder: a loaded CLIP vision model. With neither it nor a folder, an earlier one is kept.
        """
        given = pretrained_model_name_or_path_or_dict, subfolder, weight_name
        columns: list[list[Any]] = [item if isinstance(item, list) else [item] for item in given]
        count = max(map(len, columns))
        if any(len(column) not in (1, count) or not column for column in columns):
            raise InputError("The sources, subfolders and weight names must be lists of one length.")
        rows = zip(*(column * (count // len(column)) for column in columns), strict=True)
        with self.lock:
            self._check_open()
            unet = self.checkpoint.components["unet"]
            adapters = tuple(Adapter(read_adapter(*row, **hub), unet, self.builder) for row in rows)
            if image_encoder is None and image_encoder_folder is not None:
                image_encoder = load_encoder(columns[0][0], columns[1][0], image_encoder_folder, hub)
            earlier = self._ip_adapters[0].encoder if self._ip_adapters else None
            encoder = earlier if image_encoder is None else library_model(image_encoder, self.builder)
            for adapter in adapters if encoder else ():
                adapter.read_with(encoder)
            self._ip_adapters = adapters

    def unload_ip_adapter(self) -> None:
        self._ip_adapters = ()

    def set_ip_adapter_scale(self, scale: Any) -> None:
        """A number or diffusers' dictionary by block, or a list with one for each adapter."""
        with self.lock:
            adapters = self._ip_adapters
            scales = scale if isinstance(scale, list) else [scale] * len(adapters)
            if not adapters or len(scales) != len(adapters):
                raise InputError(
                    f"{len(adapters)} IP-Adapters are loaded. Load some, and give each one scale."
                )
            gains = list(map(Adapter.gains_for, adapters, scales))  # all are checked before any is set
            for adapter, gain in zip(adapters, gains, strict=True):
                adapter.gains = gain
            self._ip_revision += 1

    def read_image_prompts(self, request: Request) -> list[tuple[Adapter, Any]]:
        """Each adapter with its pictures or its embeddings."""
        given, adapters = request.given, self._ip_adapters
        if not adapters:
            given.refuse(IMAGE_PROMPTS, "needs an IP-Adapter. Call load_ip_adapter first")
        if pictured := given.ip_adapter_image is not None:
            given.refuse(IMAGE_PROMPTS[1:], "and ip_adapter_image say the same. Pass one")
            if adapters[0].encoder is None:
                raise InputError("No image encoder is loaded. Pass ip_adapter_image_embeds instead.")
        value = given.ip_adapter_image if pictured else given.ip_adapter_image_embeds
        if value is None:
            return []
        values = value if isinstance(value, list) else [value]
        if len(values) != len(adapters):
            raise InputError(
                f"There are {len(values)} image prompts for {len(adapters)} IP-Adapters. "
                "Pass one each; several pictures for one adapter go in a list of their own."
            )
        return [
            (adapter, _pictures(item) if pictured else _embeddings(item, adapter, 1 + request.guided))
            for adapter, item in zip(adapters, values, strict=True)
        ]

    def encode_image_prompts(self, request: Request) -> Callable[[], list[Tensor]]:
        """Returns what gives the UNet's image contexts: the same list, until a callback changes a scale."""
        unscaled = [
            (
                adapter,
                adapter.context(item if isinstance(item, Tensor) else adapter.embed(item, request.guided)),
            )
            for adapter, item in request.image_prompts
        ]
        scaled: dict[int, list[Tensor]] = {}

        def contexts() -> list[Tensor]:
            if self._ip_revision not in scaled:
                scaled.clear()
                rows = (
                    upload(x * adapter.gains, self.builder.device, self.builder.dtype)
                    for adapter, x in unscaled
                )
                scaled[self._ip_revision] = [x.repeat_interleave(request.count, dim=0) for x in rows]
            return scaled[self._ip_revision]

        return contexts


def _pictures(item: Any) -> list[Any]:
    return [open_image(picture) for picture in (item if isinstance(item, list) and item else [item])]


def _embeddings(item: Any, adapter: Adapter, rows: int) -> Tensor:
    wanted = 3 + adapter.from_hidden, rows, adapter.in_width
    if not isinstance(item, Tensor) or (item.ndim, *item.shape[:1], *item.shape[-1:]) != wanted:
        shape = f"[{rows}, pictures, {'patches, ' * adapter.from_hidden}{adapter.in_width}]"
        raise InputError(f"Each of ip_adapter_image_embeds must be {shape}, any negative row first.")
    return item
