"""The layers of diffusion transformers and of their text encoders. Each call is for one image or prompt."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..ops.packing import interleave
from ..ops.reference import Affine, Branch, Modulation, Ops
from .layers import BaseLayer, Linear, suits_eight_bits
from .network import Dim, Port, Scope, Tensors

Term = tuple[Tensor, Affine]  # a linear that is still to be computed: its input, and its layer


def token_port(count: Dim, width: int) -> Port:
    return Port((1, count, width))


def rope_port(count: Dim, head: int) -> Port:
    return Port((count, head), torch.float32)


class Stream:
    """A residual stream [1, tokens, channels]. What is added joins it in the same pass as the next norm."""

    def __init__(self, ops: Ops, tokens: Tensor) -> None:
        self.ops, self.tokens = ops, tokens
        self._branch: Branch | None = None

    def add(
        self, *terms: Term, gate: Tensor | None = None, eps: float | None = None, starts: Sequence[int] = ()
    ) -> None:
        """As in `Branch`. Between two additions, the stream must be read."""
        assert self._branch is None
        self._branch = Branch(terms, gate, eps, starts)

    def normed(self, norm: Modulation, quantize: bool = False) -> Tensor:
        branch, self._branch = self._branch, None
        self.tokens, result = self.ops.modulate(self.tokens, branch, norm, quantize)
        return result

    def settled(self) -> Tensor:
        if self._branch is not None:
            self.tokens, self._branch = self.ops.add_branch(self.tokens, self._branch), None
        return self.tokens

    def narrow(self, start: int, count: int) -> None:
        """Keep only these tokens, which spares the last branch the others."""
        self.tokens = self.tokens.narrow(1, start, count)
        if self._branch is not None:
            terms = [(x.narrow(1, start, count), layer) for x, layer in self._branch.terms]
            self._branch = self._branch._replace(terms=terms)


def by_stream(joint: Tensor, streams: Sequence[Stream]) -> list[Tensor]:
    """Each stream's tokens of a joint result. TensorRT cannot `split` at sizes that vary."""
    counts = [stream.tokens.shape[1] for stream in streams]
    return [joint.narrow(1, sum(counts[:index]), count) for index, count in enumerate(counts)]


class JointAttention:
    """Self-attention over one or more streams. `qkvs` has each one's layer for queries, keys and values.

    norms: the names of the RMS norms of each stream's queries and keys.
    reorder: of the channels of a head, for those norms' weights [norms, head].
    """

    def __init__(
        self,
        scope: Scope,
        qkvs: Sequence[BaseLayer],
        norms: Sequence[str],
        heads: int,
        eps: float,
        reorder: Callable[[Tensor], Tensor] = lambda weights: weights,
    ) -> None:
        self.ops, self.qkvs, self.heads, self.eps = scope.ops, qkvs, heads, eps
        self.norms = scope.declare(
            "head_norms.weight",
            [f"{name}.weight" for name in norms],
            lambda *weights: reorder(torch.stack(weights)).view(len(qkvs), 2, -1),
        )

    def __call__(
        self,
        w: Tensors,
        inputs: Sequence[Tensor],
        rope: Tensor,
        bias: Tensor | None = None,
        cached: Tensor | None = None,
    ) -> Tensor:
        streams = [(x, qkv.tensors(w)) for x, qkv in zip(inputs, self.qkvs, strict=True)]
        return self.ops.joint_attention(streams, w[self.norms], rope, self.heads, self.eps, bias, cached)

    def of_product(self, w: Tensors, qkv: Tensor, rope: Tensor, bias: Tensor | None = None) -> Tensor:
        """For one stream whose layer has been computed already."""
        return self.ops.joint_attention([(qkv, None)], w[self.norms], rope, self.heads, self.eps, bias)


def swiglu_rows(ops: Ops, *parts: Tensor) -> Tensor:
    """From the gates' rows and then the values', apart or in one matrix, as `Ops.swiglu` reads them."""
    gates, values = parts if len(parts) == 2 else parts[0].chunk(2)
    return interleave(values, gates) if ops.fused else torch.cat([values, gates])


class SwiGLU:
    """A feed-forward block. `names` are those of the gates' and the values' layers, or of one with both."""

    def __init__(self, scope: Scope, *names: str, out: str, quantize: bool) -> None:
        self.ops = scope.ops
        self.gated = Linear(scope, *names, quantize=quantize, arrange=partial(swiglu_rows, scope.ops))
        self.out = Linear(scope, out, quantize=quantize)

    def __call__(self, w: Tensors, x: Tensor) -> Term:
        return self.ops.swiglu(x, self.gated.tensors(w)), self.out.tensors(w)


def split_linear(
    scope: Scope, name: str, labels: Sequence[str], cut: Callable[[Tensor], Sequence[Tensor]], at: int
) -> list[BaseLayer]:
    """Layers, in 8 bits if the ops are, whose weights `cut` makes of one matrix. It parts them at `at`."""
    ops, source = scope.ops, [f"{name}.weight"]
    quantize = suits_eight_bits(ops, [*scope.shape(source[0]), at])

    def make(weight: Tensor) -> list[Tensor]:
        pieces = [piece.contiguous() for piece in cut(weight)]
        return [tensor for piece in pieces for tensor in ops.quantize(piece)] if quantize else pieces

    layers = [BaseLayer(scope) for _ in labels]
    for index, (layer, label) in enumerate(zip(layers, labels, strict=True)):
        if quantize:
            layer.declare_quantized(scope, f"{name}.{label}", source, make, first=2 * index)
        else:
            layer.keys["weight"] = scope.declare(f"{name}.{label}.weight", source, make, part=index)
    return layers
