"""Loading models, and their logits and replies beside those of `transformers`."""

import json
import shutil
import sys

import jax
import numpy as np
import pytest
import tiny_models as tiny
from safetensors.numpy import load_file, save_file

import jaxrl_course as rl
from jaxrl_course.backends.hardware import ACCELERATOR
from jaxrl_course.language.decoder import EMPTY, Decoder, sample

TOKENS, MASK = tiny.padded_batch()


def check_beside_transformers(model, answers, name):
    logits = np.asarray(model.logits(TOKENS, MASK))[:, ::7, ::7]
    real = MASK[:, ::7] > 0
    np.testing.assert_allclose(logits[real], answers[f"{name}/logits"][real], atol=1e-4)
    task = rl.language.Chat(tiny.PROMPTS, lambda *_: 0, max_new_tokens=40)
    played = rl.record(model, task, 2, deterministic=True)
    found = sorted(x.tolist() for x in np.split(played.action, played.length[:1]))
    assert found == sorted(answers[f"{name}/tokens.{i}"].tolist() for i in range(2))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_logits_and_greedy_tokens_are_those_of_transformers(name, answers, tmp_path):
    check_beside_transformers(rl.language.load(tiny.write(tmp_path, name, shards=3)), answers, name)
    assert "torch" not in sys.modules


def test_an_adapter_acts_as_in_peft(adapted, answers):
    check_beside_transformers(adapted, answers, "adapter")
    reply = adapted.reply([{"role": "user", "content": tiny.PROMPTS[0]}], 40)
    assert reply == answers["adapter/text.0"] and reply.truncated
    assert reply.messages[-1] == {"role": "assistant", "content": reply, "truncated": True}


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_sharded_model_on_the_accelerators_path_gives_the_same(folder, answers):
    with ACCELERATOR.in_use():
        model = rl.language.load(folder, devices=2)
        check_beside_transformers(model, answers, "smollm")
    gate = model._weights["model.layers.mlp.gate_proj.weight"]
    assert gate.addressable_shards[0].data.shape == (2, 24, 32)


def test_bfloat16_is_close_to_float32(model, folder):
    rounded = rl.language.load(folder, dtype="bfloat16").logits(TOKENS)
    assert rounded.dtype == np.float32
    assert 1e-4 < np.abs(rounded - model.logits(TOKENS)).mean() < 0.05


def test_the_cache_gives_the_plain_distribution_as_it_grows(model):
    """Slot 0 is read in chunks, across a doubling of the cache. Slot 1 is empty."""
    decoder, tokens = Decoder(model._transformer, model._weights, 2, 1), TOKENS[0]
    plain = np.asarray(jax.nn.log_softmax(model.logits(TOKENS)[0] / 0.7))
    decoder.read({0: (0, tokens[:60].tolist())})
    for at in range(60, 70):
        given = np.int32([[tokens[at], 0], [at, EMPTY], [0, 1]])
        token, log_prob, entropy = (x[0] for x in decoder.step(*given, jax.random.key(0), 0.7))
        assert log_prob == pytest.approx(plain[at, token], abs=1e-4)
        assert entropy == pytest.approx(-np.exp(plain[at]) @ plain[at], abs=1e-4)


def test_tokens_are_drawn_with_their_probabilities():
    chances = {3: 0.5, 255: 0.1, 256: 0.25, 599: 0.15}
    logits = np.full(600, -40, np.float32)
    logits[[*chances]] = np.log([*chances.values()])
    keys = jax.random.split(jax.random.key(0), 8000)
    drawn = np.asarray(jax.jit(jax.vmap(sample, (None, 0, None)))(logits, keys, 1.0)[0])
    np.testing.assert_allclose(
        [np.mean(drawn == x) for x in chances], [*chances.values()], atol=0.025
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "architecture gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantised weights"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "RoPE scaling spiral"),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
            "a sliding window",
        ),
        ({"hidden_size": "wide"}, "damaged config.json"),
        ({"intermediate_size": 64}, r"gate_proj.weight .* is F32\[48, 32\]"),
        ({"num_hidden_layers": 3}, "have no model.layers.2"),
        ({"num_hidden_layers": 1}, "also have model.layers.1"),
        ({"tie_word_embeddings": False}, "have no lm_head.weight"),
    ],
)
def test_another_kind_of_model_is_refused_by_name(changes, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        rl.language.load(tiny.write(tmp_path, **changes))


def test_damaged_and_unsafe_files_are_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        rl.language.load(copy)
    weights.rename(copy / "pytorch_model.bin")
    with pytest.raises(ValueError, match="Only safetensors"):
        rl.language.load(copy)
    index = {"weight_map": {"model.norm.weight": str(folder / "model.safetensors")}}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="files that lie beside it"):
        rl.language.load(copy)
    for path, words in ((tmp_path, "has no config.json"), (tmp_path / "absent", "is no folder")):
        with pytest.raises(ValueError, match=words):
            rl.language.load(path)


def test_code_that_comes_with_a_model_is_not_run(model, tmp_path):
    tiny.write(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoTokenizer": ["own.Own", None]})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["own.Own", None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert rl.language.load(tmp_path).reply("Hi", 4) == model.reply("Hi", 4)
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_gives_the_command_that_installs_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"^A language model needs the language extra"):
        rl.language.load(folder)


def test_a_model_without_a_template_or_tokenizer_still_has_logits(model, tmp_path):
    tiny.write(tmp_path, template=None)
    with pytest.raises(ValueError, match="has no chat template"):
        rl.language.load(tmp_path).reply("Hi")
    (tmp_path / "tokenizer.json").unlink()
    bare = rl.language.load(tmp_path)
    np.testing.assert_array_equal(bare.logits(TOKENS), model.logits(TOKENS))
    with pytest.raises(ValueError, match="has no tokenizer"):
        bare.reply("Hi")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.logits([1, 2]), r"shape \(batch, time\)"),
        (lambda model: model.logits([[1], [1, 2]]), "unequal length"),
        (lambda model: model.logits([[272]]), "from 0 to 271"),
        (lambda model: model.logits([[0] * 1025]), "context is 1,024"),
        (lambda model: model.reply("x" * 1024), "too long"),
        (lambda model: model.reply(["Hi"]), "list of messages"),
        (lambda model: model.reply("Hi", 0), "max_new_tokens must be"),
    ],
)
def test_bad_input_is_named(call, words, model):
    with pytest.raises(ValueError, match=words):
        call(model)


def test_an_exported_adapter_is_what_peft_stores(adapted, folder, tmp_path):
    original = tiny.write_adapter(tmp_path / "original", folder)
    adapted.export(tmp_path / "again")
    ours, theirs = (
        load_file(x / "adapter_model.safetensors") for x in (tmp_path / "again", original)
    )
    np.testing.assert_equal(ours, theirs)
    ours, theirs = (
        json.loads((x / "adapter_config.json").read_text()) for x in (tmp_path / "again", original)
    )
    assert ours.items() >= theirs.items()
    with pytest.raises(ValueError, match="a model or an adapter, not both"):
        adapted.export(folder)


def test_an_adapter_is_refused_on_another_model_or_of_another_kind(tmp_path):
    base = tiny.write(tmp_path / "base")
    theirs = tiny.write_adapter(tmp_path / "theirs", base)
    rl.language.load(theirs).export(tmp_path / "ours")
    weights = theirs / "adapter_model.safetensors"
    save_file(load_file(weights) | {"base_model.model.lm_head.weight": np.zeros(1, "f")}, weights)
    with pytest.raises(ValueError, match=r"also have base_model\.model\.lm_head"):
        rl.language.load(theirs)
    settings = theirs / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"use_rslora": True}))
    with pytest.raises(ValueError, match="use_rslora"):
        rl.language.load(theirs)
    tiny.write(base, seed=1)
    with pytest.raises(ValueError, match="not the model that this was trained on"):
        rl.language.load(tmp_path / "ours")
