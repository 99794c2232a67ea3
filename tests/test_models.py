import json

import jax
import numpy as np
import pytest
from helpers import TOKENIZER, flatten_arrays, make_tiny_model

import zen_cot
from zen_cot import InputError
from zen_cot.inference import scoring
from zen_cot.models import networks, pretrained, saving
from zen_cot.models.config import DecoderConfig
from zen_cot.packing import Layout
from zen_cot.stages.objectives import PrmObjective
from zen_cot.stages.pretrain import PretrainStage
from zen_cot.stages.prm_trainer import add_label_fields
from zen_cot.tasks.synthetic import base_corpus
from zen_cot.text.chains import Alternative, Chain, Problem
from zen_cot.training import update

CHAIN = Chain(("5.", "a\n\nb", "Step 3: </think>"), "5")


def count_layer_parameters(model):
    return sum(x.size for name, x in model.params["decoder"].items() if "embedding" not in name)


def test_step_score_depends_only_on_problem_and_preceding_steps():
    prm = make_tiny_model(networks.ProcessRewardModel)
    (unpacked,) = scoring.score_steps(prm, ["p?"], [[CHAIN]], Layout(1, 64, 8))
    other_chains = [
        Chain((), None),
        Chain(CHAIN.steps[:2], None),
        Chain(("6.", *CHAIN.steps[1:]), "5"),
        CHAIN,
    ]
    _, empty, prefix, edited, packed = scoring.score_steps(
        prm, ["another", "p?"], [[CHAIN], other_chains], Layout(2, 128, 16)
    )
    assert (unpacked.shape, empty.shape) == ((4,), (1,))
    assert np.abs(unpacked).max() <= 1
    np.testing.assert_allclose(packed, unpacked, atol=1e-5)
    np.testing.assert_allclose(prefix[:2], unpacked[:2], atol=1e-5)
    assert (edited != unpacked).all()


@pytest.mark.parametrize("width", [64, 512], ids=["behind a copy", "in one row"])
def test_prefix_sharing_preserves_candidate_scores_and_gradients(width):
    prm, layout = make_tiny_model(networks.ProcessRewardModel), Layout(1, width, 8)
    alternatives = [
        Alternative(index, f"Or {index} {'x' * n}", -1) for index in range(4) for n in (1, 9)
    ]
    problem = Problem("p?", "5", CHAIN, (1, 0, 1, 1), tuple(alternatives))
    chains, labels = zip(*reversed([*problem.iter_labelled_chains()]), strict=True)
    shared, unshared = (
        np.concatenate(
            scoring.start_label_probabilities(prm, ["p?"], [chains], layout, share_steps)()
        )
        for share_steps in (True, False)
    )
    np.testing.assert_allclose(shared, unshared, atol=1e-5)

    unforked = add_label_fields(
        [scoring.make_prm_segment(prm, chain, 0) for chain in chains], labels, 1.0
    )
    forked = scoring.share_common_steps(unforked)
    assert sum(len(s.tokens) for s in forked) < 0.8 * sum(len(s.tokens) for s in unforked)
    gradients = update.Gradients(PrmObjective(prm.network, "cross_entropy"), prm.params)
    actual, expected = (
        flatten_arrays(
            gradients(
                prm.params,
                {},
                update.stack_microbatches(scoring.pack_completions(prm, ["p?"], segments, layout)),
            )[0]
        )
        for segments in (forked, unforked)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_add_label_fields_keeps_labels_and_masks_unlabelled_steps():
    segment = scoring.make_prm_segment(make_tiny_model(), CHAIN, 0)
    fields = add_label_fields([segment], [[-1, None, 1, 0]], 2.0)[0].fields
    is_scored = fields["scored"] > 0
    assert [
        TOKENIZER.decode([token]) for token in np.array(segment.tokens)[np.roll(is_scored, -1)]
    ] == [
        ".\n",
        "\n",
        "\n",
        "</answer>",
    ]
    np.testing.assert_allclose(fields["label_weight"][is_scored], [1 / 3, 0, 1 / 3, 1 / 3])
    assert fields["label"][fields["label_weight"] > 0].tolist() == [-1, 1, 0]
    assert set(fields["part"][fields["weight"] > 0]) == {3}
    assert fields["weight"].sum() == pytest.approx(2)


def test_truncate_layers_keeps_one_eighth_of_layer_parameters():
    policy = make_tiny_model(layers=16)
    assert count_layer_parameters(networks.truncate_layers(policy)) == pytest.approx(
        count_layer_parameters(policy) / 8, rel=0.01
    )


def test_embedded_models_are_small_and_match_their_configs():
    policy, trunk = (zen_cot.load_policy(f"embedded:{name}") for name in ("policy", "prm_trunk"))
    assert sum(file.stat().st_size for file in pretrained.EMBEDDED.glob("*/*")) < 4e6
    assert count_layer_parameters(trunk) == pytest.approx(
        count_layer_parameters(policy) / 8, rel=0.02
    )
    for model, name in [(policy, "base_policy"), (trunk, "base_prm_trunk")]:
        assert model.config == DecoderConfig(
            base_corpus.VOCAB_SIZE, **zen_cot.load_config(name).decoder
        )
        assert model.tokenizer.encode_chain(CHAIN)[0] == TOKENIZER.encode_chain(CHAIN)[0]


@pytest.mark.parametrize("step", [0, 500, 9000])
def test_pretraining_batches_contain_no_scratchpad_markup(step):
    stage = PretrainStage(zen_cot.load_config("base_prm_trunk"))
    (pack,) = stage.make_batch(step, {}).packs["policy"]
    tags = TOKENIZER.encode("".join(base_corpus.MARKUP))
    assert len(tags) == len(base_corpus.MARKUP)
    assert not np.isin([microbatch.tokens for microbatch in pack.microbatches], tags).any()


def test_plain_prm_head_is_linear_and_loads_as_plain(tmp_path):
    prm = make_tiny_model(networks.PlainProcessRewardModel)
    assert set(prm.params) == {"decoder", "step_label"}
    saving.save_model(prm, tmp_path)
    actual, expected = (
        scoring.score_steps(x, ["p?"], [[CHAIN]]) for x in (zen_cot.load_prm(tmp_path), prm)
    )
    np.testing.assert_array_equal(actual, expected)


def test_pretrain_writes_a_loadable_model(tmp_path):
    overrides = {"steps": 2, "problems": 2, "rows": 1, "decoder.layers": 1}
    model = zen_cot.load_policy(
        zen_cot.pretrain(zen_cot.load_config("base_prm_trunk", overrides), tmp_path)
    )
    assert model.config.layers == 1
    assert np.isfinite(flatten_arrays(model.params)).all()


def test_prm_round_trips_through_save_and_load(tmp_path):
    prm = make_tiny_model(networks.ProcessRewardModel, end_ids=[1, 106])
    saving.save_model(prm, tmp_path / "prm")
    loaded = zen_cot.load_prm(tmp_path / "prm")
    jax.tree.map(np.testing.assert_array_equal, loaded.params, prm.params)
    assert loaded.tokenizer.end_ids == (1, 106)
    with pytest.raises(InputError, match="not a trained prm"):
        zen_cot.load_prm("embedded:prm_trunk")


@pytest.fixture
def model_directory(tmp_path):
    saving.save_model(make_tiny_model(), tmp_path / "model")
    return tmp_path / "model"


def test_load_policy_includes_end_ids_of_generation_config(model_directory):
    (model_directory / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert zen_cot.load_policy(model_directory).tokenizer.end_ids == (*TOKENIZER.end_ids, 7, 9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 4}}, "longrope"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4, "novel": 1}}, "novel"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "high_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "default", "novel": 1}}, "novel"),
        ({"use_sliding_window": True, "sliding_window": 0}, "sliding_window"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": "1"}, "max_window"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"model_type": "gemma2", "hidden_activation": "relu"}, "hidden_activation"),
        ({"model_type": "gemma2", "final_logit_softcapping": -1}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "rope_parameters": {"factor": 2}}, "rope_parameters"),
        ({"model_type": "gemma3", "text_config": 1}, "text_config"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "divide"),
        ({"eos_token_id": None}, "eos_token_id"),
        ({"intermediate_size": 8}, "mlp.* shape"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"model_type": "llama"}, "_norm"),
    ],
)
def test_load_policy_rejects_unsupported_config(model_directory, change, cause):
    (model_directory / "generation_config.json").unlink()
    (model_directory / "config.json").write_text(
        json.dumps(json.loads((model_directory / "config.json").read_text()) | change)
    )
    with pytest.raises(InputError, match=cause):
        zen_cot.load_policy(model_directory)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_load_policy_rejects_truncated_file(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:50])
    with pytest.raises(InputError, match=str(model_directory)):
        zen_cot.load_policy(model_directory)


def test_load_policy_ignores_pickle_and_python_files(model_directory):
    (model_directory / "own.py").write_text("raise SystemExit")
    settings = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(
        json.dumps(settings | {"auto_map": {"AutoModel": "own.M"}})
    )
    assert zen_cot.load_policy(model_directory).config == make_tiny_model().config
    (model_directory / "model.safetensors").rename(model_directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are never read"):
        zen_cot.load_policy(model_directory)


def test_load_policy_rejects_tokenizer_larger_than_embedding_table(tmp_path):
    saving.save_model(make_tiny_model(vocab_size=300), tmp_path)
    with pytest.raises(InputError, match="more tokens than the model's 300"):
        zen_cot.load_policy(tmp_path)
