"""A BERT-style encoder as a graph that gives a vector for each token of each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from pilothouse_judge.engines.local.weights.conversion import Weights
from pilothouse_judge.engines.local.weights.graph import MASKED, MODEL_FILE, Graph, Outputs

MODEL_TYPES = ("bert", "roberta", "xlm-roberta")


def check_bert(config: Mapping[str, Any]) -> None:
    """Raises ValueError unless `build_bert` knows a model with this config.json."""
    if (kind := config.get("model_type")) not in MODEL_TYPES:
        raise ValueError(f"its model_type is {kind!r}, and only {', '.join(MODEL_TYPES)} can be converted")
    for setting, needed in {"hidden_act": "gelu", "position_embedding_type": "absolute"}.items():
        if config.get(setting, needed) != needed:
            raise ValueError(f"its {setting} is {config[setting]!r}, and only {needed!r} can be converted")


def build_bert(graph: Graph, weights: Weights, config: Mapping[str, Any]) -> Outputs:
    return _Bert(graph, weights, config).build()


class _Bert:
    def __init__(self, graph: Graph, weights: Weights, config: Mapping[str, Any]) -> None:
        self._graph = graph
        self._op = graph.op
        self._weights = weights
        self._config = config
        self._heads = config["num_attention_heads"]
        self._width = config["hidden_size"] // self._heads

    def build(self) -> Outputs:
        op = self._op
        ids, mask = (self._graph.input(name, ["rows", "tokens"]) for name in ("input_ids", "attention_mask"))
        is_padding = op("Sub", np.array(1, np.float32), op("Cast", mask, to=TensorProto.FLOAT))
        bias = self._graph.reshape(op("Mul", is_padding, MASKED), 0, 1, 1, -1)
        tokens = self._embed(ids)
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            attended = self._attend(f"{layer}.attention.self", tokens, bias)
            tokens = self._add_to(tokens, f"{layer}.attention.output", attended)
            widened = op("Gelu", self._linear(f"{layer}.intermediate.dense", tokens))
            tokens = self._add_to(tokens, f"{layer}.output", widened)
        return {MODEL_FILE: {"last_hidden_state": tokens}}

    def _embed(self, ids: str) -> str:
        op = self._op
        words, positions, types = (
            self._weights(f"embeddings.{name}_embeddings.weight")
            for name in ("word", "position", "token_type")
        )
        # RoBERTa counts positions from after its padding token.
        first = 0 if self._config["model_type"] == "bert" else self._config["pad_token_id"] + 1
        length = op("Shape", ids, start=1)
        places = op("Slice", positions[first:] + types[0], np.array([0], np.int64), length)
        return self._normalise(
            "embeddings", op("Add", self._graph.rows(self._graph.table(words), ids), places)
        )

    def _attend(self, name: str, tokens: str, bias: str) -> str:
        op, reshape = self._op, self._graph.reshape

        def by_head(part: str, axes: tuple[int, ...] = (0, 2, 1, 3)) -> str:
            projected = self._linear(f"{name}.{part}", tokens)
            return op("Transpose", reshape(projected, 0, 0, self._heads, self._width), perm=axes)

        scores = op("MatMul", by_head("query"), by_head("key", (0, 2, 3, 1)))
        scaled = op("Mul", scores, np.array(self._width**-0.5, np.float32))
        attended = op("MatMul", op("Softmax", op("Add", scaled, bias)), by_head("value"))
        return reshape(op("Transpose", attended, perm=(0, 2, 1, 3)), 0, 0, -1)

    def _add_to(self, tokens: str, name: str, source: str) -> str:
        return self._normalise(name, self._op("Add", tokens, self._linear(f"{name}.dense", source)))

    def _linear(self, name: str, source: str) -> str:
        product = self._graph.linear(source, self._weights(f"{name}.weight"))
        return self._op("Add", product, self._weights(f"{name}.bias"))

    def _normalise(self, name: str, tokens: str) -> str:
        scale, shift = (self._weights(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        epsilon = self._config.get("layer_norm_eps", 1e-12)
        return self._op("LayerNormalization", tokens, scale, shift, epsilon=epsilon)
