"""Krea 2's transformer, as three networks: for the timesteps, for a prompt, and for a step.

Its RMS norms store their weights less 1, and a sigmoid of each token gates attention's result.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.layers import Linear
from ...models.network import PATCHES, STEPS, TOKENS, Config, Network, Port, Scope, Shapes, Tensors
from ...models.time import sinusoid
from ...models.transformer import JointAttention, Stream, SwiGLU, Term, rope_port, token_port
from ...ops.reference import Modulation, Ops

VECTORS = 6  # of a block: a scale, a shift and a gate for attention, and the same for the feed-forward block


def _norm(scope: Scope, name: str) -> str:
    return scope.declare(f"{name}.weight", make=lambda weight: weight.float() + 1, dtype=torch.float32)


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


class KreaLayers:
    """Those of one block, of the text's fusion or of the step."""

    def __init__(self, scope: Scope, quantize: bool) -> None:
        own, self.ops = scope / "attn", scope.ops
        self.qkv = Linear(own, "to_q", "to_k", "to_v", quantize=quantize)
        self.gate, self.out = (Linear(own, name, quantize=quantize) for name in ("to_gate", "to_out.0"))
        self.mlp = SwiGLU(scope / "ff", "gate", "up", out="down", quantize=quantize)

    def gated(self, w: Tensors, x: Tensor, mixed: Tensor) -> Term:
        """From attention's input and its result."""
        return self.ops.sigmoid_gate(mixed, self.gate(w, x), self.out.quantized), self.out.tensors(w)


class FusionBlock(KreaLayers):
    """Its tokens have no positions. Each row of a batch attends to itself."""

    def __init__(self, scope: Scope, config: Config) -> None:
        super().__init__(scope, quantize=False)
        self.norms = {name: _norm(scope, name) for name in ("norm1", "norm2", "attn.norm_q", "attn.norm_k")}
        self.heads, self.eps = config["text_num_attention_heads"], config["norm_eps"]
        self.widths = [scope.shape(f"attn.to_{name}.weight")[0] for name in "qkv"]

    def __call__(self, w: Tensors, stream: Stream) -> None:
        first, second, *of_heads = (Modulation(w[key], None, self.eps) for key in self.norms.values())
        x = stream.normed(first)
        *qk, v = self.qkv(w, x).split(self.widths, -1)
        q, k = (
            Stream(self.ops, one.unflatten(-1, (-1, len(norm.scale)))).normed(norm).flatten(2)
            for one, norm in zip(qk, of_heads, strict=True)
        )
        stream.add(self.gated(w, x, self.ops.grouped_attention(q, k, v, self.heads, None)))
        stream.add(self.mlp(w, stream.normed(second)))


class KreaBlock(KreaLayers):
    def __init__(self, scope: Scope, config: Config) -> None:
        super().__init__(scope, quantize=True)
        heads, self.eps = config["num_attention_heads"], config["norm_eps"]
        norms = ["norm_q", "norm_k"]
        self.attention = JointAttention(scope / "attn", [self.qkv], norms, heads, self.eps, lambda x: x + 1)

    def __call__(self, w: Tensors, stream: Stream, vectors: Tensor, rope: Tensor) -> None:
        """Its scales have the norms' weights in them."""
        x = stream.normed(
            Modulation(vectors[0], vectors[1], self.eps), self.qkv.quantized and self.gate.quantized
        )
        stream.add(self.gated(w, x, self.attention(w, [x], rope)), gate=vectors[2])
        x = stream.normed(Modulation(vectors[3], vectors[4], self.eps), self.mlp.gated.quantized)
        stream.add(self.mlp(w, x), gate=vectors[5])


class KreaConditioning(Network):
    """Returns `modulation` [steps, `VECTORS` + 1, dim]: what all blocks share, and the time's embedding."""

    outputs = ("modulation",)
    occasional = True

    def __init__(self, config: Config, shapes: Shapes, ops: Ops) -> None:
        super().__init__(shapes, ops)
        names = "time_embed.linear_1", "time_embed.linear_2", "time_mod_proj"
        self.first, self.second, self.linear = (Linear(self.scope, name) for name in names)
        self.width = config["timestep_embed_dim"]
        self.inputs = {"timesteps": Port((STEPS,), torch.float32)}  # 1000 is noise, and 0 the picture

    def __call__(self, w: Tensors, feeds: Tensors) -> tuple[Tensor, ...]:
        waves = sinusoid(feeds["timesteps"], self.width).to(self.first.tensors(w).weight.dtype)
        time = self.second(w, _gelu(self.first(w, waves)))
        return (torch.cat([self.linear(w, _gelu(time)), time], 1).unflatten(1, (VECTORS + 1, -1)),)


class KreaContext(Network):
    """Returns `text`. `prompt` has several of the encoder's hidden states side by side.

    Each token's states attend to each other and are summed, and then the tokens attend to each other.
    """

    outputs = ("text",)
    occasional, graphed = True, False  # nearly every prompt has another length

    def __init__(self, config: Config, shapes: Shapes, ops: Ops) -> None:
        super().__init__(shapes, ops)
        fusion, last, self.eps = self.scope / "text_fusion", self.scope / "txt_in", config["norm_eps"]
        self.of_states, self.of_tokens = (
            [FusionBlock(block, config) for block in fusion.each(f"{kind}_blocks")]
            for kind in ("layerwise", "refiner")
        )
        self.shares, self.states = fusion.declare("projector.weight"), config["num_text_layers"]
        self.norm, self.first, self.second = (
            _norm(last, "norm"),
            Linear(last, "linear_1"),
            Linear(last, "linear_2"),
        )
        self.inputs = {"prompt": token_port(TOKENS, self.states * config["text_hidden_dim"])}

    def __call__(self, w: Tensors, feeds: Tensors) -> tuple[Tensor, ...]:
        stream = Stream(self.ops, feeds["prompt"][0].unflatten(1, (self.states, -1)))
        for block in self.of_states:
            block(w, stream)
        stream = Stream(self.ops, (w[self.shares] @ stream.settled()).transpose(0, 1))
        for block in self.of_tokens:
            block(w, stream)
        x = stream.normed(Modulation(w[self.norm], None, self.eps))
        return (self.second(w, _gelu(self.first(w, x))),)


class KreaTransformer(Network):
    """Returns `velocity` for each of the `patches`, towards noise. The `text` has no padding."""

    outputs = ("velocity",)
    shapes_in_use = 32  # each length of prompt in a batch is another

    def __init__(self, config: Config, shapes: Shapes, ops: Ops) -> None:
        super().__init__(shapes, ops)
        scope, self.eps, head = self.scope, config["norm_eps"], config["attention_head_dim"]
        self.embedder, self.final = Linear(scope, "img_in"), Linear(scope, "final_layer.linear")
        self.blocks = [KreaBlock(block, config) for block in scope.each("transformer_blocks")]
        names = [f"transformer_blocks.{number}" for number in range(len(self.blocks))]
        tables = [f"{name}.scale_shift_table" for name in names]
        norms = [f"{name}.norm{number}.weight" for name in names for number in (1, 2)]
        self.tables = scope.declare("tables", tables, lambda *parts: torch.cat(parts).unflatten(0, (-1, 3)))
        self.norms = scope.declare(
            "norms", norms, lambda *parts: torch.stack(parts).float() + 1, torch.float32
        )
        self.last_table = scope.declare("final_layer.scale_shift_table")
        self.last_norm = _norm(scope, "final_layer.norm")
        self.inputs = {
            "patches": token_port(PATCHES, config["in_channels"]),
            "rope": rope_port(PATCHES, head),
            "text": token_port(TOKENS, self.embedder.width),
            "text_rope": rope_port(TOKENS, head),
            "modulation": Port((VECTORS + 1, self.embedder.width)),
        }

    def __call__(self, w: Tensors, feeds: Tensors) -> tuple[Tensor, ...]:
        text, modulation = feeds["text"], feeds["modulation"].float()
        shared = torch.cat([modulation[:VECTORS].unflatten(0, (2, 3))] * len(self.blocks))
        scales, shifts, gates = (shared + w[self.tables]).unbind(1)  # of every branch at once
        vectors = torch.stack([(scales + 1) * w[self.norms], shifts, gates], 1).to(text.dtype)
        stream = Stream(self.ops, torch.cat([text, self.embedder(w, feeds["patches"])], 1))
        rope = torch.cat([feeds["text_rope"], feeds["rope"]])
        for block, own in zip(self.blocks, vectors.view(len(self.blocks), VECTORS, -1), strict=True):
            block(w, stream, own, rope)
        stream.narrow(text.shape[1], feeds["patches"].shape[1])
        scale, shift = modulation[VECTORS] + w[self.last_table]
        return (self.final(w, stream.normed(Modulation((scale + 1) * w[self.last_norm], shift, self.eps))),)
