"""The many spellings of a LoRA's keys. One file can mix them, so each key is resolved on its own."""

import re
from collections.abc import Mapping

from .component import Component

# What follows the module's name -> the part that it holds.
_PARTS = {
    **{f"{side}.weight": side for side in ("up", "down")},
    **{f"lora_{side}.weight": side for side in ("up", "down", "mid")},
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "up_bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "w_norm": "diff",
    "b_norm": "diff_b",
    **{name: name for name in ("alpha", "dora_scale", "diff", "diff_b")},
    **{f"hada_{name}": f"hada_{name}" for name in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")},
    **{f"lokr_{name}": f"lokr_{name}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")},
}
# Endings that mark an algorithm that is not implemented.
REFUSED = {
    "oft_blocks": "OFT or BOFT",
    "oft_diag": "OFT",
    "oft_R.weight": "OFT",
    "a1.weight": "GLoRA",
    "on_input": "IA3",
    "ia3_l": "IA3",
    "lambda_layer": "T-LoRA",
}
_ADAPTER_NAME = re.compile(r"(\.lora_(?:A|B|magnitude_vector))\.[^.]+(\.weight|\.bias)$")
_OWNERS = {
    "text_encoder_2": "te2|text_encoder_2|text_encoders_clip_g_transformer",
    "text_encoder": "te1|te|text_encoder|text_encoders_clip_l_transformer",
    "unet": "unet|(?:model_)?diffusion_model",
}
_MODULE = re.compile(
    "(?:lora_|lycoris_)?(?:(?:{})_)?".format("|".join(f"(?P<{k}>{v})" for k, v in _OWNERS.items()))
    + "(?:base_model_model_)?(?:text_model_)?(?P<path>.*?)(?:_lora|_lora_linear_layer)?",
    re.DOTALL,
)

# diffusers' names -> those of the original Stable Diffusion code, and of diffusers' early text LoRAs.
_OUTER = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_BLOCK = re.compile(r"(down|mid|up)_blocks?\.(?:(\d+)\.)?(\w+)\.(\d+)\.(.+)")


def split_key(key: str) -> tuple[str, str] | None:
    """A key's module, as the file spells it, and its part."""
    pieces = _ADAPTER_NAME.sub(r"\1\2", key).rsplit(".", 2)
    if len(pieces) == 3 and (part := _PARTS.get(f"{pieces[1]}.{pieces[2]}")):
        return pieces[0], part
    part = _PARTS.get(pieces[-1])
    return (".".join(pieces[:-1]), part) if part and len(pieces) > 1 else None


class Modules:
    """The modules of a model that an adapter can change, under every name that files give them."""

    def __init__(self, components: Mapping[str, Component]) -> None:
        self.components = {name: components[name] for name in _OWNERS if name in components}
        self._tables = {name: _spellings(component) for name, component in self.components.items()}
        # A key that names no component belongs to the UNet, or to the text encoder if there is only one.
        self._unnamed = list(self._tables) if len(self._tables) <= 2 else ["unet"]

    def find(self, spelled: str) -> tuple[str, str] | None:
        """The component and the module in it."""
        match = _MODULE.fullmatch(spelled.replace(".", "_"))
        assert match  # every part of the pattern is optional
        path = match["path"].replace("_processor_", "_")
        for owner in [name for name in _OWNERS if match[name]] or self._unnamed:
            if module := self._tables.get(owner, {}).get(path):
                return owner, module
        return None


def _spellings(component: Component) -> dict[str, str]:
    modules = [name.removesuffix(".weight") for name in component.shapes if name.endswith(".weight")]
    table: dict[str, str] = {}
    for module in modules:
        if "conv_in.weight" in component.shapes:
            names = [module, module.removesuffix(".0"), _original_name(module, component)]
        else:
            names = [module, re.sub(r"(\w+)_proj$", r"to_\1", module)]
        table |= {name.replace(".", "_"): module for name in names}
    return table


def _original_name(module: str, unet: Component) -> str:
    match = _BLOCK.fullmatch(module)
    if not match:
        return _OUTER.get(module, module)
    side, level, kind, index, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    attention = kind == "attentions"
    rest = _RESNET.get(rest, rest) if kind == "resnets" else rest
    if side == "mid":
        return f"middle_block.{2 * index + attention}.{rest}"
    layers = unet.config["layers_per_block"]
    stride = 1 + (layers if isinstance(layers, int) else layers[0])  # original blocks to a level
    if kind == "downsamplers":
        return f"input_blocks.{stride * (level + 1)}.0.op"
    if kind == "upsamplers":
        place = 1 + (f"up_blocks.{level}.attentions.0.norm.weight" in unet.shapes)
        return f"output_blocks.{stride * (level + 1) - 1}.{place}.conv"
    blocks, first = ("input_blocks", 1) if side == "down" else ("output_blocks", 0)
    return f"{blocks}.{first + stride * level + index}.{int(attention)}.{rest}"
