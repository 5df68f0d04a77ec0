"""Rewrites a quantised model so that the rows of a batch cannot change each other's vectors.

ONNX Runtime's dynamic quantisation scales a layer's input by the extremes of the whole tensor, so one
text's answer would depend on the others in its batch. Here each token is scaled by its own.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from pilothouse_judge.engines.local.features import Array

_STEP, _MIDDLE, _LEAST, _LAST_AXIS = (
    f"per_token/{name}" for name in ("step", "middle", "least", "last_axis")
)
CONSTANTS: dict[str, Array] = {
    _STEP: np.array(1 / 127, np.float32),
    _MIDDLE: np.array(128, np.uint8),
    # So that a row of zeros is not divided by zero.
    _LEAST: np.array(1e-12, np.float32),
    _LAST_AXIS: np.array([-1], np.int64),
}
RUNTIME_DOMAIN = "com.microsoft"
_AXES_ARE_AN_INPUT_FROM = 18


def quantise_per_token(path: Path) -> Path | bytes:
    """What ONNX Runtime should load: the file itself, if there is nothing that can be rewritten."""
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    producers = {output: node for node in graph.node for output in node.output}
    weights = {weight.name for weight in graph.initializer}
    layers = {node.output[0]: found for node in graph.node if (found := _layer(node, producers, weights))}
    # A branch or a loop reads values without naming them as inputs.
    if not layers or any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return path
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
        for name, value in CONSTANTS.items()
    ]
    quantised: set[str] = set()
    for node in graph.node:
        if not (layer := layers.get(node.output[0])):
            nodes.append(node)
            continue
        source = layer[0]
        if source not in quantised:
            quantised.add(source)
            nodes += quantise(source, opsets[""])
        nodes += multiply(*layer, node.output[0])
    kept = needed(nodes, {output.name for output in graph.output})
    graph.ClearField("node")
    graph.node.extend(kept)
    if RUNTIME_DOMAIN not in opsets:
        model.opset_import.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
    onnx.load_external_data_for_model(model, str(path.parent))
    return model.SerializeToString()


def _layer(
    last: NodeProto, producers: Mapping[str, NodeProto], weights: set[str]
) -> tuple[str, str, str, str] | None:
    """If `last` ends a quantised layer: its input, and its weights with their scale and zero point."""

    def produced_by(node: NodeProto | None, place: int, operator: str) -> NodeProto | None:
        producer = producers.get(node.input[place]) if node else None
        return producer if producer and producer.op_type == operator else None

    if last.op_type != "Mul":
        return None
    product = produced_by(produced_by(last, 0, "Cast"), 0, "MatMulInteger")
    quantiser = produced_by(product, 0, "DynamicQuantizeLinear")
    scales = produced_by(last, 1, "Mul")
    if not (product and quantiser and scales) or scales.input[0] != quantiser.output[1]:
        return None
    match list(product.input):
        case [_, matrix, _, zero_point] if matrix in weights:
            return quantiser.input[0], matrix, scales.input[1], zero_point
    return None


def quantise(source: str, opset: int) -> Iterator[NodeProto]:
    def reduce(operator: str, output: str) -> NodeProto:
        if opset >= _AXES_ARE_AN_INPUT_FROM:
            return helper.make_node(operator, [source, _LAST_AXIS], [output])
        return helper.make_node(operator, [source], [output], axes=[-1])

    high, low, depth, reach, inverse, unit = (
        f"{source}/{name}" for name in ("high", "low", "depth", "reach", "inverse", "unit")
    )
    yield reduce("ReduceMax", high)
    yield reduce("ReduceMin", low)
    yield helper.make_node("Neg", [low], [depth])
    yield helper.make_node("Max", [high, depth, _LEAST], [reach])
    yield helper.make_node("Reciprocal", [reach], [inverse])
    yield helper.make_node("Mul", [source, inverse], [unit])
    yield helper.make_node("QuantizeLinear", [unit, _STEP, _MIDDLE], [f"{source}/bytes"])


def multiply(source: str, matrix: str, scale: str, zero_point: str, output: str) -> Iterator[NodeProto]:
    inputs = [f"{source}/bytes", matrix, _STEP, scale, _MIDDLE, zero_point]
    yield helper.make_node("MatMulIntegerToFloat", inputs, [f"{output}/unit"], domain=RUNTIME_DOMAIN)
    yield helper.make_node("Mul", [f"{output}/unit", f"{source}/reach"], [output])


def needed(nodes: list[NodeProto], outputs: set[str]) -> list[NodeProto]:
    """ONNX Runtime would also run the nodes that nothing reads any more."""
    kept = []
    for node in reversed(nodes):
        if not outputs.isdisjoint(node.output):
            outputs.update(node.input)
            kept.append(node)
    return kept[::-1]
