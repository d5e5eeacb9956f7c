"""Qwen-Image 2.1's transformer, as four networks: for the timesteps, a prompt's text, the prefix and a step.

The prefix is the prompt with its reference pictures. It sees neither the image nor the timestep, so it passes
the blocks once, and each step attends to the keys and values that it left there.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.layers import Linear
from ...models.network import (
    PATCHES,
    PREFIX,
    STEPS,
    TOKENS,
    Config,
    Network,
    Port,
    Scope,
    Shapes,
    Tensors,
    require,
)
from ...models.time import TimeEmbedding
from ...models.transformer import JointAttention, Stream, SwiGLU, rope_port, token_port
from ...ops.reference import Modulation, Ops

VECTORS = 5  # that all blocks share: attention's scale and gate, the feed-forward block's, and the last scale


class QwenImageBlock:
    def __init__(self, scope: Scope, config: Config) -> None:
        own, self.ops, self.eps = scope / "attn", scope.ops, config["eps"]
        self.qkv, self.out = (
            Linear(own, "to_q", "to_k", "to_v", quantize=True),
            Linear(own, "to_out.0", quantize=True),
        )
        self.attention = JointAttention(
            own, [self.qkv], ["norm_q", "norm_k"], config["num_attention_heads"], self.eps
        )
        self.mlp = SwiGLU(scope / "img_mlp", "gate_layer", "proj", out="out", quantize=True)

    def normed(self, stream: Stream, modulation: Tensor) -> Tensor:
        """What attention reads."""
        return stream.normed(Modulation(modulation[0], None, self.eps, centred=True), self.qkv.quantized)

    def finish(self, w: Tensors, stream: Stream, mixed: Tensor, modulation: Tensor) -> None:
        """All that follows attention."""
        stream.add((mixed, self.out.tensors(w)), gate=modulation[1])
        x = stream.normed(Modulation(modulation[2], None, self.eps, centred=True), self.mlp.gated.quantized)
        stream.add(self.mlp(w, x), gate=modulation[3])


class QwenImageConditioning(Network):
    """Returns `modulation` [steps, `VECTORS`, dim], with 1 added to the scales, and the gates' tanh."""

    outputs = ("modulation",)
    occasional = True

    def __init__(self, config: Config, shapes: Shapes, ops: Ops) -> None:
        super().__init__(shapes, ops)
        self.time = TimeEmbedding(self.scope / "time_text_embed.timestep_embedder")
        self.linear = Linear(self.scope, "modulation.1", "norm_out.linear", name="modulations")
        self.inputs = {"timesteps": Port((STEPS,), torch.float32)}  # 1000 is noise, and 0 the picture

    def __call__(self, w: Tensors, feeds: Tensors) -> tuple[Tensor, ...]:
        vectors = self.linear(w, F.silu(self.time.of(w, feeds["timesteps"]))).unflatten(1, (VECTORS, -1))
        return (torch.stack([x.tanh() if i % 2 else x + 1 for i, x in enumerate(vectors.unbind(1))], 1),)


class QwenImageContext(Network):
    """Returns `text`: the encoded prompt at the transformer's width."""

    outputs = ("text",)
    occasional, graphed = True, False

    def __init__(self, config: Config, shapes: Shapes, ops: Ops) -> None:
        super().__init__(shapes, ops)
        scope, self.eps = self.scope / "txt_in", config["eps"]
        self.norm = scope.declare(
            "text_norm.weight", make=lambda weight: weight.float() + 1, dtype=torch.float32
        )
        self.first, self.second = Linear(scope, "in_layer"), Linear(scope, "out_layer")
        self.inputs = {"prompt": token_port(TOKENS, config["context_in_dim"])}

    def __call__(self, w: Tensors, feeds: Tensors) -> tuple[Tensor, ...]:
        x = Stream(self.ops, feeds["prompt"]).normed(Modulation(w[self.norm], None, self.eps))
        return (self.second(w, F.gelu(self.first(w, x), approximate="tanh")),)


class QwenImageBlocks(Network):
    """What the prefix and a step have in common. `cached` names each block's keys and values."""

    def __init__(self, config: Config, shapes: Shapes, ops: Ops) -> None:
        super().__init__(shapes, ops)
        require(
            config,
            "transformer",
            patch_size=(1,),
            causal_condition=(True,),
            out_channels=(None, config["in_channels"]),
        )
        self.embedder, self.eps = Linear(self.scope, "img_in"), config["eps"]
        self.blocks = [QwenImageBlock(block, config) for block in self.scope.each("transformer_blocks")]
        self.cached = tuple(f"cached_{number}" for number in range(len(self.blocks)))
        self.bulky = self.cached  # 2 GiB for a reference picture
        self.inputs = {
            "prefix_rope": rope_port(PREFIX, config["attention_head_dim"]),
            "modulation": Port((VECTORS, self.embedder.width)),
        }


class QwenImagePrefix(QwenImageBlocks):
    """A token is a row of `text` or of `patches`, and zeros in the other. `modulation` is timestep 0's."""

    graphed = False  # it runs once for each prompt, and nearly every one has another length

    def __init__(self, config: Config, shapes: Shapes, ops: Ops) -> None:
        super().__init__(config, shapes, ops)
        self.outputs = self.cached
        self.inputs |= {
            "text": token_port(PREFIX, self.embedder.width),
            "patches": token_port(PREFIX, config["in_channels"]),
            "bias": Port((PREFIX, PREFIX)),
        }

    def __call__(self, w: Tensors, feeds: Tensors) -> tuple[Tensor, ...]:
        return tuple(self.results(w, feeds))

    def results(self, w: Tensors, feeds: Tensors) -> Iterator[Tensor]:
        stream = Stream(self.ops, self.embedder(w, feeds["patches"], feeds["text"]))
        modulation = feeds["modulation"]
        for block in self.blocks:
            qkv = block.qkv(w, block.normed(stream, modulation))
            yield qkv[..., self.embedder.width :].clone(memory_format=torch.contiguous_format)
            if block is not self.blocks[-1]:
                mixed = block.attention.of_product(w, qkv, feeds["prefix_rope"], feeds["bias"])
                block.finish(w, stream, mixed, modulation)


class QwenImageTransformer(QwenImageBlocks):
    """Returns `velocity` for each of the `patches`, towards noise."""

    outputs = ("velocity",)
    graphed_bytes = 256 << 20

    def __init__(self, config: Config, shapes: Shapes, ops: Ops) -> None:
        super().__init__(config, shapes, ops)
        self.final = Linear(self.scope, "proj_out")
        self.inputs |= {
            "patches": token_port(PATCHES, config["in_channels"]),
            "rope": rope_port(PATCHES, config["attention_head_dim"]),
            **dict.fromkeys(self.cached, token_port(PREFIX, 2 * self.embedder.width)),
        }

    def __call__(self, w: Tensors, feeds: Tensors) -> tuple[Tensor, ...]:
        stream, modulation = Stream(self.ops, self.embedder(w, feeds["patches"])), feeds["modulation"]
        rope = torch.cat([feeds["rope"], feeds["prefix_rope"]])
        for block, name in zip(self.blocks, self.cached, strict=True):
            mixed = block.attention(w, [block.normed(stream, modulation)], rope, cached=feeds[name])
            block.finish(w, stream, mixed, modulation)
        return (self.final(w, stream.normed(Modulation(modulation[4], None, self.eps, centred=True))),)
