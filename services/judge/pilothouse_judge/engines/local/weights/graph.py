"""Writes an ONNX graph whose large layers are in int8."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pilothouse_judge.engines.local.features import Array
from pilothouse_judge.engines.local.quantisation import CONSTANTS, RUNTIME_DOMAIN, multiply, needed, quantise

MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "weights.bin"
_OPSET = 20
_IR_VERSION = 10
# Without VNNI, x86 adds two products in 16 bits, and larger weights would overflow them.
_LARGEST_WEIGHT = 64
# A smaller constant stays in the graph, where shape inference can read it.
_LARGE_BYTES = 1024
# ONNX Runtime maps a weight into memory only if it starts on a page.
_PAGE_BYTES = 2**16

# Added to an attention score, it hides the token.
MASKED = np.array(-1e9, np.float32)

# A value's name, or a constant.
Operand = str | Array
# For each file to write, its outputs' values by name.
Outputs = Mapping[str, Mapping[str, str]]


class Graph:
    """Weights go straight to a file, so the memory needed is that of the largest layer."""

    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self._names = (f"v{number}" for number in itertools.count())
        self._nodes: list[onnx.NodeProto] = []
        self._constants = [numpy_helper.from_array(value, name) for name, value in CONSTANTS.items()]
        self._inputs: list[onnx.ValueInfoProto] = []
        self._quantised: set[str] = set()

    def input(self, name: str, axes: Sequence[str | int], kind: int = TensorProto.INT64) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, axes))
        return name

    def op(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        output = next(self._names)
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, value: Array) -> str:
        name = next(self._names)
        if value.nbytes < _LARGE_BYTES:
            self._constants.append(numpy_helper.from_array(value, name))
            return name
        offset = self._weights.seek(-self._weights.tell() % _PAGE_BYTES, 1)
        self._weights.write(value.tobytes())
        tensor = TensorProto(
            name=name,
            data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
            dims=value.shape,
            data_location=TensorProto.EXTERNAL,
        )
        for key, where in {"location": WEIGHTS_FILE, "offset": offset, "length": value.nbytes}.items():
            tensor.external_data.add(key=key, value=str(where))
        self._constants.append(tensor)
        return name

    def linear(self, source: str, weight: Array) -> str:
        """`weight` has a row for each output, as in PyTorch. Each token is quantised by its own extremes."""
        if source not in self._quantised:
            self._quantised.add(source)
            self._nodes += quantise(source, _OPSET)
        scales = np.maximum(np.abs(weight).max(axis=1), 1e-12) / _LARGEST_WEIGHT
        matrix = np.rint(weight / scales[:, None]).astype(np.int8).T
        output = next(self._names)
        self._nodes += multiply(source, self.constant(matrix), self.constant(scales), "", output)
        return output

    def table(self, embeddings: Array) -> str:
        """It is kept in half precision."""
        return self.constant(embeddings.astype(np.float16))

    def rows(self, table: str, ids: str) -> str:
        return self.op("Cast", self.op("Gather", table, ids), to=TensorProto.FLOAT)

    def reshape(self, source: str, *shape: int) -> str:
        return self.op("Reshape", source, np.array(shape, np.int64))

    def save(self, folder: Path, files: Outputs) -> None:
        """Each file gets only what its outputs need. They share the file of weights."""
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        for file, outputs in files.items():
            named = [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
            nodes = needed(self._nodes + named, set(outputs))
            read = {name for node in nodes for name in node.input}
            graph = helper.make_graph(
                nodes,
                "model",
                [each for each in self._inputs if each.name in read],
                [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
                [each for each in self._constants if each.name in read],
            )
            model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
            (folder / file).write_bytes(model.SerializeToString())
