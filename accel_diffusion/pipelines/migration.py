"""What scripts written for diffusers reach for and a pipeline here lacks. Each says what to do instead."""

from typing import Any, NoReturn, Self

import torch

from ..errors import InputError

_PARTS = ("unet", "vae", "text_encoder", "text_encoder_2", "controlnet")
_OFFLOAD = ("enable_model_cpu_offload", "enable_sequential_cpu_offload", "enable_group_offload")
_BUILT_IN = (
    "enable_vae_slicing",
    "enable_vae_tiling",
    "enable_attention_slicing",
    "enable_xformers_memory_efficient_attention",
    "fuse_qkv_projections",
    "upcast_vae",
    "enable_lora_hotswap",
)
REMEDIES = {
    **{name: f"It runs as an engine. To replace it, pass {name}= when loading" for name in _PARTS},
    **dict.fromkeys(("tokenizer", "tokenizer_2"), "Use encode_prompt, or emphasis=True for weighted words"),
    **dict.fromkeys(("image_encoder", "feature_extractor"), "Pass image_encoder= to load_ip_adapter"),
    **dict.fromkeys(_OFFLOAD, "Load the model with low_memory=True"),
    **dict.fromkeys(_BUILT_IN, "Leave the call out: the engines see to that"),
    "enable_freeu": "FreeU is not implemented",
    "components": "Pass image=, mask_image= or control_image= to this pipeline: it runs every workflow",
}


class Migration:
    device: torch.device
    dtype: torch.dtype

    def to(self, *arguments: Any, **options: Any) -> Self:
        """Engines cannot move or change type, so this only checks."""
        for value in [*arguments, *options.values()]:
            if value not in (None, self.dtype, self.device.index) and str(value) not in (
                self.device.type,
                str(self.device),
            ):
                raise InputError(
                    f"The pipeline is on {self.device}, in {self.dtype}. "
                    "Choose device= and dtype= when loading it."
                )
        return self


def _absent(name: str, remedy: str) -> property:
    """Without a setter, `pipe.vae = other` would succeed and change nothing."""

    def read(pipe: Migration) -> NoReturn:
        raise AttributeError(f"{type(pipe).__name__} has no {name}. {remedy}.")

    def assign(pipe: Migration, value: Any) -> NoReturn:
        raise InputError(f"{name} cannot be assigned. {remedy}.")

    return property(read, assign)


for _name, _remedy in REMEDIES.items():
    setattr(Migration, _name, _absent(_name, _remedy))
