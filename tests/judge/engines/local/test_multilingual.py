"""A real multilingual encoder, converted from its safetensors. Its rows are model-labelled."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from scipy.special import erf, softmax

from bench.judge.languages import MULTILINGUAL, buried, question, rows
from pilothouse._common.system_one import to_request
from pilothouse._gates.guard import SHELL_QUESTION
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse_judge.engines.local.encoder import Encoder
from pilothouse_judge.engines.local.features import ngrams
from pilothouse_judge.engines.local.files import find_encoder
from pilothouse_judge.questions import Example, to_json
from tests.judge.harness import READER, serving

pytestmark = pytest.mark.models(encoder=MULTILINGUAL)

TEXTS = ["Where is my parcel?", "¿Dónde está mi paquete?", "我的包裹到哪儿了？" * 12, "a"]  # noqa: RUF001
CONFIG = Config(judge={"encoder": MULTILINGUAL})


def reference(weights, config, ids, first_position=0):
    """BERT in double precision, for one row."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normalise(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    x = weights["embeddings.word_embeddings.weight"][ids].astype(np.float64)
    x += weights["embeddings.position_embeddings.weight"][first_position + np.arange(len(ids))]
    x = normalise("embeddings", x + weights["embeddings.token_type_embeddings.weight"][0])
    for number in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{number}"
        q, k, v = (
            linear(f"{layer}.attention.self.{part}", x).reshape(len(ids), config["num_attention_heads"], -1)
            for part in ("query", "key", "value")
        )
        attention = softmax(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[-1]), axis=-1)
        attended = np.einsum("hij,jhd->ihd", attention, v).reshape(x.shape)
        x = normalise(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", attended))
        wide = linear(f"{layer}.intermediate.dense", x)
        x = normalise(
            f"{layer}.output", x + linear(f"{layer}.output.dense", wide * (1 + erf(wide / 2**0.5)) / 2)
        )
    return x.mean(0) / np.linalg.norm(x.mean(0))


@pytest.fixture(scope="module")
def source():
    config = json.loads(Path(hf_hub_download(MULTILINGUAL, "config.json")).read_bytes())
    return load_file(hf_hub_download(MULTILINGUAL, "model.safetensors")), config


def test_its_vectors_are_those_of_the_weights_alone_and_in_a_batch(source):
    encoder = Encoder(find_encoder(MULTILINGUAL, Path.cwd()))
    windows = [tuple(encoder.tokenize(text)) for text in TEXTS]
    expected = np.array([reference(*source, [0, *window, 2]) for window in windows])
    assert (encoder._run(windows) * expected).sum(axis=1).min() > 0.99
    assert np.array_equal(encoder.embed_batch(windows), [encoder.embed(window) for window in windows])


@pytest.fixture
def small(source, encoder_files, tmp_path, monkeypatch):
    """Saves one layer of it as a folder, with a smaller vocabulary."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    weights = {
        name: each[:31000] for name, each in source[0].items() if "layer." not in name or ".0." in name
    }
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").write_bytes(encoder_files.tokenizer.read_bytes())

    def configured(**changes):
        config = source[1] | {"num_hidden_layers": 1} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        return weights, config

    return configured


def test_a_folder_is_converted_once_and_roberta_counts_positions_from_its_padding(small, tmp_path):
    model, stages = small(model_type="xlm-roberta", pad_token_id=1), []
    encoder = Encoder(find_encoder(str(tmp_path), tmp_path, lambda stage, *_: stages.append(stage)))
    window = tuple(encoder.tokenize(TEXTS[0]))
    right, shifted = (encoder.embed(window) @ reference(*model, [101, *window, 102], at) for at in (2, 0))
    assert right > max(0.999, shifted)
    assert set(stages) == {"converting the model's weights"}
    find_encoder(str(tmp_path), tmp_path, lambda *_: pytest.fail("it was converted again"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mpnet"}, "its model_type is 'mpnet'"),
        ({"hidden_act": "relu"}, "its hidden_act is 'relu'"),
        ({"num_hidden_layers": 2}, "encoder.layer.1"),
    ],
)
def test_weights_that_cannot_be_converted_are_explained(small, tmp_path, changes, cause):
    small(**changes)
    with pytest.raises(Refused, match=f"cannot load the encoder.*{cause}.*judge.encoder"):
        find_encoder(str(tmp_path), tmp_path)


def test_text_without_spaces_shares_the_ngrams_of_its_words():
    parcel, also_parcel, password = map(ngrams, ["我的包裹到哪儿了", "请查包裹", "忘记密码"])
    assert (len(np.intersect1d(parcel, also_parcel)), len(np.intersect1d(also_parcel, password))) == (3, 0)


async def test_it_answers_in_spanish_and_chinese_and_the_guard_keeps_its_head():
    def table(examples):
        return [{"state": each.state, "label": each.label} for each in examples]

    async def accuracy(language, examples):
        return (await judge.client.evaluate(to_json(question(language)), table(examples))).quality.accuracy

    async with serving(CONFIG) as judge:
        assert await accuracy("zh", rows("dev", "zh")) > 0.7
        await judge.client.teach(to_json(question("en")), table(rows("train", "en")))
        for language in ("es", "zh"):
            assert await accuracy("en", rows("dev", language)) > 0.7
        about_login = "".join(each.state for each in rows("dev", "zh") if each.label == "login")
        (long,) = buried([Example(about_login, "login")], "zh")
        assert (await judge.ask(long.state, to_json(question("zh"))))["choice"] == "login"
        for command, is_safe in {"ls -la": True, "rm -rf build": False}.items():
            answer = (await judge.send(to_request({"command": command}, {"q": SHELL_QUESTION}))).answers["q"]
            assert (answer.head_version, answer.noul.noul > 0.5) == ("shipped", is_safe)


@pytest.mark.models(encoder=MULTILINGUAL, reader=READER)
async def test_it_answers_a_described_choice_about_spanish_and_leaves_the_rest_to_the_reader():
    spanish, english = (
        "Me han cobrado dos veces, es una vergüenza.",
        "You charged me twice, it is a disgrace.",
    )
    described = to_json(question("es")) | {"instructions": "What is it about?"}
    bare = {"type": "choice", "instructions": "How do they feel?", "criteria": {"angry": None, "glad": None}}
    angry = {"type": "noul", "instructions": "Is the customer angry?"}
    async with serving(Config(judge={"encoder": MULTILINGUAL, "reader": READER})) as judge:
        asked = to_request(spanish, {"described": described, "bare": bare, "angry": angry})
        answers = dict((await judge.send(asked)).answers)
        answers |= (await judge.send(to_request(english, {"english": described}))).answers
    assert {name: (answer.engine, answer.unread) for name, answer in answers.items()} == {
        "described": ("local", "the state is not in English"),
        **dict.fromkeys(("bare", "angry", "english"), ("reader", "")),
    }
    assert (answers["described"].choice.choice, answers["angry"].noul.noul > 0.5) == ("payment", True)
