"""Simplifies an exported graph, and turns its weight inputs into external initialisers."""

import math
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter

from ...errors import InputError

ALIGNMENT = 64  # of each tensor in the weight file


def optimize(
    exported: bytes, weights: Collection[str], data_file: str, extra_outputs: Sequence[str], fuse: bool
) -> bytes:
    """The initialisers are named by recipe key and point into `data_file`, which need not exist.

    fuse: use ONNX Runtime's own attention, whose memory does not grow with the square of the image's area.
    """
    model = ir.from_proto(onnx.load_model_from_string(exported))
    _mark_outputs(model.graph, extra_outputs)
    if fuse:
        rule = rewriter.pattern.RewriteRule(_attention, _fused_attention)
        rewriter.pattern.RewriteRuleSet([rule]).apply_to_model(model)
        for node in model.graph:
            if node.op_type == "MultiHeadAttention":
                node.name = node.outputs[0].name
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass(size_limit=1 << 16)(model)
    optimizer.fold_constants(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)
    _externalise(model.graph, weights, data_file)
    for node in model.graph:  # the tracer's symbols mean nothing to a runtime, which infers shapes itself
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None
            elif value.shape is not None:
                value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
    return ir.to_proto(model).SerializeToString()


def _mark_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    """Each name is a layer's, which stands for its result, or a tensor's. The output takes that name."""
    results: dict[str, ir.Value] = {}
    layer = None
    for node in graph:
        for read in node.inputs:
            if read is not None and read.name and read.name.endswith(".weight"):
                layer = read.name.removesuffix(".weight")
        result = node.outputs[0]
        if result.name and result.shape is not None:
            results[result.name] = result
        if layer and result.shape is not None and len(result.shape) > 1:  # steps within a layer have none
            results[layer], layer = result, None
    for name in names:
        if name not in results:
            near = ", ".join(get_close_matches(name, results, cutoff=0))
            raise InputError(f"There is no layer or tensor called {name!r} to mark as an output. Try {near}.")
        result = results[name]
        if result.name == name and result.is_graph_output():
            continue
        if result.name == name:
            result.name = f"{name}/marked"
        output = ir.Value(name=name, type=result.type, shape=result.shape)
        graph.append(ir.node("Identity", [result], outputs=[output], name=f"{name}/output"))
        graph.outputs.append(output)


def _attention(op: Any, q: Any, k: Any, v: Any, q_heads: Any, k_heads: Any, v_heads: Any) -> Any:
    scale, merged = rewriter.pattern.Var("scale"), rewriter.pattern.Var("merged")
    scaled = op.Mul(op.Transpose(op.Reshape(q, q_heads)), scale)
    scores = op.Softmax(op.MatMul(scaled, op.Transpose(op.Reshape(k, k_heads))))
    return op.Reshape(op.Transpose(op.MatMul(scores, op.Transpose(op.Reshape(v, v_heads)))), merged)


def _fused_attention(op: Any, q: Any, k: Any, v: Any, q_heads: ir.Value, **_: Any) -> Any:
    split = ir.convenience.get_const_tensor(q_heads)
    assert split is not None
    return op.MultiHeadAttention(
        q, k, v, num_heads=int(split.numpy()[2]), _domain="com.microsoft", _version=1
    )


def _externalise(graph: ir.Graph, weights: Collection[str], data_file: str) -> None:
    offset = 0
    for value in [value for value in graph.inputs if value.name in weights]:
        graph.inputs.remove(value)
        if not value.uses():
            continue
        assert value.name and value.dtype and value.shape is not None
        nbytes = int(value.dtype.itemsize) * math.prod(value.shape.numpy())
        value.const_value = ir.ExternalTensor(
            data_file, offset, nbytes, value.dtype, shape=value.shape, name=value.name
        )
        graph.register_initializer(value)
        offset += -(-nbytes // ALIGNMENT) * ALIGNMENT
