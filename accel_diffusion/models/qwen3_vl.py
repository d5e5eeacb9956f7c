"""Qwen3-VL as an encoder: Qwen3's layers, and a vision tower that turns a picture into tokens for them.

A picture's token, or slot, stands for a square of 2x2 patches.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.reference import Ops
from .layers import LayerNorm, Linear
from .network import PREFIX, SLOTS, Config, Network, Port, Scope, Shapes, Tensors, require
from .positions import Rope
from .qwen3 import Qwen3Encoder
from .transformer import Stream

PATCH, MERGE = 16, 2  # pixels to a side of a patch, and patches to a side of a slot
EPS = 1e-6


def text_part(config: Config) -> tuple[Config, str]:
    """Its config, and what its parameters' names start with. A file may hold it without the vision tower."""
    return (config["text_config"], "language_model.") if "text_config" in config else (config, "")


class InterleavedRope(Rope):
    """The text part's. The pairs of a head take the frame, the row and the column in turn."""

    def __init__(self, config: Config, device: torch.device) -> None:
        settings, head = config["rope_parameters"], config["head_dim"]
        super().__init__([head], settings["rope_theta"], device)
        counts = settings.get("mrope_section", (24, 20, 20))
        axes = [pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(head // 2)]
        self._axes = torch.tensor(axes).to(device, non_blocking=device.type == "cuda")


class Qwen3VLEncoder(Qwen3Encoder):
    """Returns `hidden`: these `states` of text alone or, with none, the last layer's before the final norm.

    For that one, `deepstack` has the vision tower's features from within it, and zeros for text. One set is
    added after each of the first layers.
    """

    graphed_bytes = 16 << 20  # about 500 tokens. A picture has twice as many

    def __init__(self, config: Config, shapes: Shapes, ops: Ops, states: Sequence[int] = ()) -> None:
        text, prefix = text_part(config)
        super().__init__(
            text, shapes, ops, states or [text["num_hidden_layers"]], prefix, bool(states), PREFIX
        )
        depth = len(config.get("vision_config", {}).get("deepstack_visual_indexes", ()))
        if depth and not states:
            self.inputs["deepstack"] = Port((depth, PREFIX, text["hidden_size"]))

    def after_layer(self, number: int, stream: Stream, feeds: Tensors) -> None:
        if "deepstack" in feeds and number < len(feeds["deepstack"]):
            stream.tokens = stream.settled() + feeds["deepstack"][number]


class VisionBlock:
    def __init__(self, scope: Scope, heads: int) -> None:
        self.ops, self.heads = scope.ops, heads
        self.norm1, self.norm2 = (LayerNorm(scope, name, EPS) for name in ("norm1", "norm2"))
        self.qkv, self.out = Linear(scope, "attn.qkv"), Linear(scope, "attn.proj")
        self.first, self.second = Linear(scope, "mlp.linear_fc1"), Linear(scope, "mlp.linear_fc2")

    def __call__(self, w: Tensors, x: Tensor, turns: Sequence[Tensor]) -> Tensor:
        q, k, v = self.qkv(w, self.norm1(w, x)).chunk(3, dim=-1)
        x = self.out(w, self.ops.attention(self._turn(q, *turns), self._turn(k, *turns), v, self.heads), x)
        return self.second(w, self.ops.gelu_linear(self.norm2(w, x), self.first.tensors(w)), x)

    def _turn(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """RoPE, which here pairs a channel with the one half a head on."""
        real, imaginary = x.float().unflatten(-1, (self.heads, 2, -1)).unbind(-2)
        turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -2)
        return turned.flatten(2).to(x.dtype)


class PatchMerger:
    """From each slot's patches to a token of the text part. Its norm is over a patch, or over a slot."""

    def __init__(self, scope: Scope) -> None:
        self.norm, self.norm_width = LayerNorm(scope, "norm", EPS), scope.shape("norm.weight")[0]
        self.first, self.second = Linear(scope, "linear_fc1"), Linear(scope, "linear_fc2")

    def __call__(self, w: Tensors, x: Tensor) -> Tensor:
        slots = self.norm(w, x.reshape(1, -1, self.norm_width)).reshape(1, -1, self.first.width)
        return self.second(w, F.gelu(self.first(w, slots)))


class VisionTower(Network):
    """Returns `features` [sets, slots, channels] of one picture: its tokens, and then those for `deepstack`.

    Each input has a row for each patch of each slot. `places` are the learnt embeddings of their positions.
    """

    outputs = ("features",)
    occasional, graphed = True, False

    def __init__(self, config: Config, shapes: Shapes, ops: Ops) -> None:
        super().__init__(shapes, ops)
        config, scope = config["vision_config"], self.scope / "visual"
        require(
            config,
            "vision tower",
            hidden_act=("gelu_pytorch_tanh",),
            patch_size=(PATCH,),
            spatial_merge_size=(MERGE,),
            in_channels=(3,),
        )
        self.embedder, self.frames = Linear(scope, "patch_embed.proj"), config["temporal_patch_size"]
        self.blocks = [VisionBlock(block, config["num_heads"]) for block in scope.each("blocks")]
        self.merger, mergers = PatchMerger(scope / "merger"), scope.each("deepstack_merger_list")
        self.mergers = dict(zip(config["deepstack_visual_indexes"], map(PatchMerger, mergers), strict=True))
        self.inputs = {
            "pixels": Port((SLOTS, MERGE**2, 3 * PATCH**2)),
            "places": Port((SLOTS, MERGE**2, config["hidden_size"])),
            "rope": Port((SLOTS, MERGE**2, config["hidden_size"] // config["num_heads"]), torch.float32),
        }

    def __call__(self, w: Tensors, feeds: Tensors) -> tuple[Tensor, ...]:
        pixels, places, rope = (feeds[name].flatten(0, 1) for name in ("pixels", "places", "rope"))
        # It was made for video, so a picture is repeated as each frame of a patch.
        frames = torch.cat([pixels.unflatten(1, (3, -1))] * self.frames, -1).flatten(1)
        x, turns = self.embedder(w, frames[None], places[None]), rope.unflatten(1, (1, -1, 2)).unbind(-1)
        deepstack = []
        for number, block in enumerate(self.blocks):
            x = block(w, x, turns)
            if number in self.mergers:
                deepstack.append(self.mergers[number](w, x))
        return (torch.cat([self.merger(w, x), *deepstack]),)
