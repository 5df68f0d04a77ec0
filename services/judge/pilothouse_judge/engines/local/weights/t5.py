"""T5 as two graphs: one reads a prompt, and the other scores chosen next tokens. It generates nothing.

The caller gives each pair of tokens its bucket of relative position, or the number of buckets to hide one
from the other. So the decoder can take a tree of answers in one pass.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from pilothouse_judge.engines.local.weights.conversion import Weights
from pilothouse_judge.engines.local.weights.graph import MASKED, MODEL_FILE, Graph, Outputs

DECODER_FILE = "decoder.onnx"


def check_t5(config: Mapping[str, Any]) -> None:
    """Raises ValueError unless `build_t5` knows a model with this config.json."""
    if config.get("model_type") not in ("t5", "mt5") or config.get("feed_forward_proj") != "gated-gelu":
        raise ValueError("it is not built like Flan-T5")


def build_t5(graph: Graph, weights: Weights, config: Mapping[str, Any]) -> Outputs:
    return _T5(graph, weights, config).build()


class _T5:
    def __init__(self, graph: Graph, weights: Weights, config: Mapping[str, Any]) -> None:
        self._graph = graph
        self._op = graph.op
        self._weights = weights
        self._config = config
        self._heads, self._width = config["num_heads"], config["d_kv"]

    def build(self) -> Outputs:
        graph = self._graph
        embeddings, head = (graph.table(self._weights(f"{name}.weight")) for name in ("shared", "lm_head"))
        prompt, answers, candidates = (
            graph.rows(table, graph.input(name, [name]))
            for table, name in ((embeddings, "prompt"), (embeddings, "answers"), (head, "candidates"))
        )
        context = graph.input("context", ["prompt", self._config["d_model"]], TensorProto.FLOAT)
        encoded = self._stack("encoder", prompt, "prompt_buckets", None)
        decoded = self._stack("decoder", answers, "answer_buckets", context)
        return {
            MODEL_FILE: {"encoded": encoded},
            DECODER_FILE: {"logits": self._op("Gemm", decoded, candidates, transB=1)},
        }

    def _stack(self, name: str, tokens: str, buckets: str, encoded: str | None) -> str:
        op = self._op
        table = self._weights(f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight")
        table = np.vstack([table, np.full(self._heads, MASKED, np.float32)])
        bias = op("Gather", table.T, self._graph.input(buckets, [f"{name}_tokens"] * 2), axis=1)
        for block in range(self._config["num_decoder_layers" if encoded else "num_layers"]):
            layer = f"{name}.block.{block}.layer"
            tokens = op("Add", tokens, self._self_attention(f"{layer}.0", tokens, bias))
            if encoded:
                tokens = op("Add", tokens, self._cross_attention(f"{layer}.1", tokens, encoded))
            tokens = op("Add", tokens, self._feed_forward(f"{layer}.{2 if encoded else 1}", tokens))
        return self._normalise(f"{name}.final_layer_norm", tokens)

    def _self_attention(self, layer: str, tokens: str, bias: str) -> str:
        op, source = self._op, self._normalise(f"{layer}.layer_norm", tokens)
        queries, keys, values = (self._linear(f"{layer}.SelfAttention.{part}", source) for part in "qkv")
        scores = op("MatMul", self._by_head(queries), self._by_head(keys, (1, 2, 0)))
        attended = op("MatMul", op("Softmax", op("Add", scores, bias)), self._by_head(values))
        return self._linear(f"{layer}.SelfAttention.o", self._by_token(attended))

    def _cross_attention(self, layer: str, tokens: str, encoded: str) -> str:
        """Applies the keys' and values' weights on the side of the answers, which have far fewer tokens."""
        op, name = self._op, f"{layer}.EncDecAttention"
        keys, values = (
            self._weights(f"{name}.{part}.weight").reshape(self._heads, self._width, -1) for part in "kv"
        )
        queries = self._by_head(self._linear(f"{name}.q", self._normalise(f"{layer}.layer_norm", tokens)))
        size = self._config["d_model"]
        scores = op("Gemm", self._graph.reshape(op("MatMul", queries, keys), -1, size), encoded, transB=1)
        attended = self._graph.reshape(op("MatMul", op("Softmax", scores), encoded), self._heads, -1, size)
        return self._linear(f"{name}.o", self._by_token(op("MatMul", attended, values.transpose(0, 2, 1))))

    def _feed_forward(self, layer: str, tokens: str) -> str:
        op, name = self._op, f"{layer}.DenseReluDense"
        source = self._normalise(f"{layer}.layer_norm", tokens)
        gate = op("Gelu", self._linear(f"{name}.wi_0", source), approximate="tanh")
        return self._linear(f"{name}.wo", op("Mul", gate, self._linear(f"{name}.wi_1", source)))

    def _normalise(self, name: str, tokens: str) -> str:
        epsilon = self._config["layer_norm_epsilon"]
        return self._op(
            "SimplifiedLayerNormalization", tokens, self._weights(f"{name}.weight"), epsilon=epsilon
        )

    def _linear(self, name: str, source: str) -> str:
        return self._graph.linear(source, self._weights(f"{name}.weight"))

    def _by_head(self, tokens: str, axes: tuple[int, ...] = (1, 0, 2)) -> str:
        return self._op("Transpose", self._graph.reshape(tokens, -1, self._heads, self._width), perm=axes)

    def _by_token(self, heads: str) -> str:
        return self._graph.reshape(
            self._op("Transpose", heads, perm=(1, 0, 2)), -1, self._heads * self._width
        )
