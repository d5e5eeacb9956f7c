"""IP-Adapter: pictures as prompts. Their keys and values are computed once a request, like the text's."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.loaders import UNet2DConditionLoadersMixin
from torch import Tensor

from ..engines.builder import EngineBuilder
from ..errors import InputError, ModelError
from ..models.network import Scope
from ..models.unet import Trunk
from ..ops.reference import Ops
from ..weights.component import Component
from ..weights.files import contents_of, read_tensors
from ..weights.hub import ACCESS, Repository, fetch_file
from .arguments import IMAGE_PROMPTS, Arguments
from .companions import library_model
from .images import open_image
from .limits import check_number
from .request import Request
from .transfers import upload


class Adapter:
    """One file: a projection from CLIP's view of a picture to tokens, and each layer's keys and values."""

    def __init__(self, tensors: Mapping[str, Tensor], unet: Component, builder: EngineBuilder) -> None:
        if not any(name.startswith("image_proj.") for name in tensors):
            raise ModelError(
                "The file has no image_proj tensors, so it is not an IP-Adapter. Check its name."
            )
        if any("lora" in name or "perceiver_resampler" in name for name in tensors):
            raise ModelError("FaceID adapters are not implemented. Use a plain or a Plus IP-Adapter.")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ModelError("The IP-Adapter holds NaN or infinity. Download it again.")
        owners = Trunk(Scope(unet.shapes, Ops()), unet.config).context.owners
        self.layers = [owner.prefix for owner in owners]
        self.widths = [owner.shape("to_k.weight")[0] for owner in owners]
        # The file counts attention layers, self and cross in turn: down, up, then the middle.
        order = sorted(self.layers, key=lambda layer: layer.startswith("mid"))
        shapes = {
            f"ip_adapter.{2 * order.index(owner.prefix) + 1}.to_{part}_ip.weight": owner.shape("to_k.weight")
            for owner in owners
            for part in "kv"
        }
        if shapes != {name: x.shape for name, x in tensors.items() if not name.startswith("image_proj.")}:
            raise ModelError("The IP-Adapter does not fit this UNet. Use one made for this model family.")
        self.projection = library_model(_projection(tensors), builder)
        self.from_hidden = not hasattr(self.projection, "num_image_text_embeds")  # Plus reads every patch
        self.in_width = next(
            m.in_features for m in self.projection.modules() if isinstance(m, torch.nn.Linear)
        )
        self.weight = torch.cat([tensors[name] for name in shapes]).to(next(self.projection.parameters()))
        self.gains = self.gains_for(1.0)

    def gains_for(self, scale: Any) -> Tensor:
        """A factor for each column: the scale multiplies the values, and leaves the keys."""
        pairs = torch.tensor([[1.0, _layer_scale(scale, layer, self.layers)] for layer in self.layers])
        return (
            pairs.flatten().repeat_interleave(torch.tensor(self.widths).repeat_interleave(2)).to(self.weight)
        )

    def context(self, embeds: Tensor) -> Tensor:
        """From [rows, pictures, ...] to [rows, tokens, columns], before the scale."""
        tokens = self.projection(upload(embeds, self.weight.device, self.weight.dtype).flatten(0, 1))
        return F.linear(tokens.reshape(len(embeds), -1, tokens.shape[-1]), self.weight)


class ImagePrompts:
    def __init__(self, unet: Component, builder: EngineBuilder) -> None:
        self.unet, self.builder = unet, builder
        self.adapters: list[Adapter] = []
        self.encoder = self.processor = None
        self._revision = 0

    def load(
        self,
        source: Any,
        subfolder: Any,
        weight_name: Any,
        encoder_folder: str | None,
        encoder: Any,
        **hub: Any,
    ) -> None:
        """Replaces the adapters. A refused file changes nothing."""
        from transformers import CLIPImageProcessor

        columns = [
            list(item) if isinstance(item, list) else [item] for item in (source, subfolder, weight_name)
        ]
        count = max(map(len, columns))
        if not count or any(len(column) not in (1, count) for column in columns):
            raise InputError("The sources, subfolders and weight names must be lists of one length.")
        rows = list(zip(*(column * (count // len(column)) for column in columns), strict=True))
        adapters = [Adapter(_read(*row, hub), self.unet, self.builder) for row in rows]
        if encoder is None and self.encoder is None and encoder_folder is not None:
            encoder = _load_encoder(*rows[0][:2], encoder_folder, hub)
        encoder = self.encoder if encoder is None else library_model(encoder, self.builder)
        for adapter in adapters if encoder else ():
            width = encoder.config.hidden_size if adapter.from_hidden else encoder.config.projection_dim
            if width != adapter.in_width:
                raise ModelError(
                    f"The IP-Adapter reads width {adapter.in_width}, and the image encoder gives "
                    f"{width}. Name its own with image_encoder_folder=, such as 'models/image_encoder'."
                )
        self.adapters, self.encoder = adapters, encoder
        if encoder:
            self.processor = CLIPImageProcessor(
                size=encoder.config.image_size, crop_size=encoder.config.image_size
            )

    def unload(self) -> None:
        self.adapters, self.encoder, self.processor = [], None, None

    def set_scale(self, scale: Any) -> None:
        scales = scale if isinstance(scale, list) else [scale] * len(self.adapters)
        if not self.adapters or len(scales) != len(self.adapters):
            raise InputError(
                f"{len(self.adapters)} IP-Adapters are loaded. Load some, and give each one scale."
            )
        gains = [adapter.gains_for(item) for adapter, item in zip(self.adapters, scales, strict=True)]
        for adapter, gain in zip(self.adapters, gains, strict=True):
            adapter.gains = gain
        self._revision += 1

    def read(self, request: Request) -> list[Any]:
        """For each adapter, its pictures or its embeddings. Nothing, if the request has no image prompt."""
        given: Arguments = request.given
        if not self.adapters:
            given.refuse(IMAGE_PROMPTS, "needs an IP-Adapter. Call load_ip_adapter first")
        if given.ip_adapter_image is not None:
            given.refuse(IMAGE_PROMPTS[1:], "and ip_adapter_image say the same. Pass one")
            if self.encoder is None:
                raise InputError("No image encoder is loaded. Pass ip_adapter_image_embeds instead.")
        value = given.ip_adapter_image_embeds if given.ip_adapter_image is None else given.ip_adapter_image
        if value is None:
            return []
        values = value if isinstance(value, list) else [value]
        if len(values) != len(self.adapters):
            raise InputError(
                f"There are {len(values)} image prompts for {len(self.adapters)} IP-Adapters. "
                "Pass one each; several pictures for one adapter go in a list of their own."
            )
        if given.ip_adapter_image is not None:
            return [
                [open_image(x) for x in (item if item and isinstance(item, list) else [item])]
                for item in values
            ]
        for adapter, embeds in zip(self.adapters, values, strict=True):
            rows = 1 + request.guided
            wanted = 3 + adapter.from_hidden, rows, adapter.in_width
            if (
                not isinstance(embeds, Tensor)
                or (embeds.ndim, *embeds.shape[:1], *embeds.shape[-1:]) != wanted
            ):
                shape = f"[{rows}, pictures, {'patches, ' * adapter.from_hidden}{adapter.in_width}]"
                raise InputError(f"Each of ip_adapter_image_embeds must be {shape}, any negative row first.")
        return values

    def encode(self, request: Request) -> Callable[[], list[Tensor]]:
        """Returns what gives the UNet's image contexts: the same list, until a callback changes a scale."""
        unscaled = []
        for adapter, item in zip(self.adapters, request.image_prompts, strict=False):
            embeds = item if isinstance(item, Tensor) else self._embed(adapter, item, request.guided)
            unscaled.append((adapter, adapter.context(embeds)))
        scaled: dict[int, list[Tensor]] = {}

        def contexts() -> list[Tensor]:
            if self._revision not in scaled:
                scaled.clear()
                rows = (
                    upload(x * adapter.gains, self.builder.device, self.builder.dtype)
                    for adapter, x in unscaled
                )
                scaled[self._revision] = [x.repeat_interleave(request.count, dim=0) for x in rows]
            return scaled[self._revision]

        return contexts

    def _embed(self, adapter: Adapter, pictures: Sequence[Any], guided: bool) -> Tensor:
        encoder: Any = self.encoder
        processor: Any = self.processor
        pixels = upload(processor(pictures, return_tensors="pt").pixel_values, encoder.device, encoder.dtype)
        if not adapter.from_hidden:
            embeds = encoder(pixels).image_embeds
            return torch.stack([torch.zeros_like(embeds), embeds]) if guided else embeds[None]
        pixels = torch.cat([torch.zeros_like(pixels), pixels]) if guided else pixels
        return encoder(pixels, output_hidden_states=True).hidden_states[-2].unflatten(0, (1 + guided, -1))


def _read(
    source: Any, subfolder: str | None, weight_name: str | None, hub: dict[str, Any]
) -> dict[str, Tensor]:
    if isinstance(source, Mapping):
        return contents_of(source)[0]
    return read_tensors(fetch_file(source, weight_name, subfolder=subfolder, **hub))[0]


def _projection(tensors: Mapping[str, Tensor]) -> Any:
    """diffusers tells the kinds apart; without its low-memory loading, it needs no UNet for that."""
    own = {
        name.removeprefix("image_proj."): x for name, x in tensors.items() if name.startswith("image_proj.")
    }
    convert = UNet2DConditionLoadersMixin._convert_ip_adapter_image_proj_to_diffusers
    try:
        with torch.random.fork_rng(devices=[]):
            return convert(None, own, low_cpu_mem_usage=False)
    except (KeyError, RuntimeError) as error:
        raise ModelError(
            f"The IP-Adapter's projection is of an unknown kind ({error}). Use another."
        ) from error


def _load_encoder(source: Any, subfolder: str | None, folder: str, hub: dict[str, Any]) -> Any:
    """As in diffusers, a bare folder name is inside `subfolder`."""
    from transformers import CLIPVisionModelWithProjection

    path = Path(folder)
    if not path.is_absolute():
        if isinstance(source, Mapping):
            raise InputError(
                "A state dict has no image encoder. Pass image_encoder=, or image_encoder_folder=None."
            )
        root = Path(source).parent if Path(source).is_file() else source
        inside = Path("" if "/" in folder else subfolder or "", folder)
        repository = Repository(root, **{key: hub[key] for key in (*ACCESS, "revision") if key in hub})
        repository.get(f"{inside}/config.json")
        path = repository.get(f"{inside}/model.safetensors", f"{inside}/pytorch_model.bin").parent
    try:
        return CLIPVisionModelWithProjection.from_pretrained(path, local_files_only=True)
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot load the image encoder in {path}: {error}") from error


def _layer_scale(scale: Any, layer: str, layers: Sequence[str]) -> float:
    """A number, or diffusers' form for some layers: {"up": {"block_0": [0, 1, 0]}}. The others get 0."""
    block, _, rest = layer.partition(".attentions.")  # such as "up_blocks.0" and "2.transformer_blocks..."
    side = block.partition("_")[0]
    if isinstance(scale, Mapping):
        scale = _entry(scale, side, {"down", "mid", "up"})
        if isinstance(scale, Mapping) and side != "mid":
            known = {f"block_{other.split('.')[1]}" for other in layers if other.startswith(side)}
            scale = _entry(scale, f"block_{block.partition('.')[2]}", known)
        count = len({other.partition(".transformer")[0] for other in layers if other.startswith(f"{block}.")})
        if isinstance(scale, list) and len(scale) in (1, count):
            scale = scale[int(rest.partition(".")[0]) % len(scale)]
        elif isinstance(scale, list):
            raise InputError(f"{block} has {count} attentions, not {len(scale)}. Give a scale for each.")
    return check_number("An IP-Adapter's scale", scale)


def _entry(scales: Mapping[str, Any], key: str, known: set[str]) -> Any:
    if not scales.keys() <= known:
        raise InputError(
            f"An IP-Adapter's scale may name {', '.join(sorted(known))} here, not {list(scales)}."
        )
    return scales.get(key, 0)
