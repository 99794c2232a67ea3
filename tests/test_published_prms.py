"""Published PRM formats against PyTorch references that follow each publisher's usage."""

import json
import os
import pickle
import shutil
import zipfile

import fake_hub
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from helpers import flatten_arrays, make_tiny_config, make_tiny_model, read_metrics, write_rows
from tokenizers import decoders, pre_tokenizers, processors

import zen_cot
from zen_cot import Chain, InputError
from zen_cot.inference import scoring
from zen_cot.models import networks

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors_torch = pytest.importorskip("safetensors.torch")

PROBLEM = "What is 2 + 3, doubled?"
STEPS = ["First, 2 + 3 = 5.", "Then\n5 * 2 = 10", "The answer is: 10"]
MARKER, WIDTH = "\u043a\u0438", 16
SYSTEM_PROMPT = "Please reason step by step, and put your final answer within \\boxed{}."
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}"
    "</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant<|body|>\n\n{% endif %}"
)
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|turn|>", "<|body|>", "<extra_0>"]


def train_tokenizer(is_sentencepiece):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    corpus = [PROBLEM, *STEPS, f"Step 1: a {MARKER} + -", "user assistant\n\n"]
    if is_sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder, alphabet = decoders.Metaspace(), ["\n", *map(chr, range(33, 127))]
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
        corpus = " ".join(corpus).split()
    else:
        split = pre_tokenizers.Split(
            tokenizers.Regex(r" ?\w+| ?[^\s\w]+\n*|\s*\n+|\s+"), "isolated"
        )
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
        backend.decoder, alphabet = decoders.ByteLevel(), byte_level.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet
    )
    backend.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def compute_hidden_states(model, ids):
    return model.model(torch.tensor([ids])).last_hidden_state[0]


def score_qwen(model, tokenizer, steps):
    contents = {
        "system": SYSTEM_PROMPT,
        "user": PROBLEM,
        "assistant": "<extra_0>".join([*steps, ""]),
    }
    messages = [{"role": role, "content": text} for role, text in contents.items()]
    ids = tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False))
    is_scored = torch.tensor(ids) == tokenizer.convert_tokens_to_ids("<extra_0>")
    return ids[:-1], model.score(compute_hidden_states(model, ids)).softmax(-1)[is_scored, 1]


def append_steps(ids, tokenizer, steps, separator):
    positions = []
    for step in steps:
        for text in (step, separator):
            ids += tokenizer.encode(text, add_special_tokens=False)
        positions.append(len(ids) - 1)
    return positions


def score_skywork(model, tokenizer, steps):
    ids = tokenizer.encode(f"{tokenizer.bos_token}{PROBLEM}\n")
    positions = append_steps(ids, tokenizer, steps, "\n")
    return ids, model.v_head.summary(compute_hidden_states(model, ids))[positions, 0].sigmoid()


def score_trl(model, tokenizer, steps, separator="\n"):
    ids = [tokenizer.bos_token_id, *tokenizer.encode(PROBLEM, add_special_tokens=False)]
    positions = append_steps(ids, tokenizer, steps, separator)
    return ids, model(torch.tensor([ids])).logits[0, positions].softmax(-1)[:, 1]


def score_shepherd(model, tokenizer, steps):
    lines = [f"Step {number}: {step} {MARKER}" for number, step in enumerate(steps, 1)]
    ids = tokenizer.encode(PROBLEM + " " + "\n".join(lines))
    logits = model(torch.tensor([ids])).logits[0][:, tokenizer.encode("+ -")[1:]]
    return ids, logits.softmax(-1)[torch.tensor(ids) == tokenizer.encode(MARKER)[-1], 0]


def score_rlhflow(model, tokenizer, steps):
    messages, scores, signs = [], [], [tokenizer.encode(sign)[-1] for sign in "+-"]
    for text in (f"{PROBLEM} {steps[0]}", *steps[1:]):
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": "+"}]
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        scores.append(model(torch.tensor([ids])).logits[0, -3, signs].softmax(-1)[0])
    return ids, torch.stack(scores)


def add_qwen_head(model):
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 2)
    model.score = torch.nn.Sequential(*layers)


def add_value_head(model):
    model.v_head = torch.nn.ModuleDict({"summary": torch.nn.Linear(WIDTH, 1)})


# The directory's name, model_type, the architecture's suffix, the added head, and the reference.
FORMATS = {
    "qwen_prm": ("prm", "qwen2", "ForProcessRewardModel", add_qwen_head, score_qwen),
    "skywork": ("prm", "qwen2", "ForPrmModel", add_value_head, score_skywork),
    "trl": ("prm", "qwen2", "ForTokenClassification", None, score_trl),
    "trl_paragraphs": (
        "Qwen2.5-Math-1.5B-Instruct-PRM-0.2",
        "mistral",
        "ForTokenClassification",
        None,
        lambda *arguments: score_trl(*arguments, "\n\n"),
    ),
    "math_shepherd": (
        "math-shepherd-mistral-7b-prm",
        "mistral",
        "ForCausalLM",
        None,
        score_shepherd,
    ),
    "rlhflow": ("Llama3.1-8B-PRM-Deepseek-Data", "llama", "ForCausalLM", None, score_rlhflow),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each format's directory and PyTorch model. Two have `.bin` files, as their publishers' do."""
    results = {}
    for name, (directory_name, family, suffix, add_head, _) in FORMATS.items():
        directory = tmp_path_factory.mktemp("checkpoint") / directory_name
        train_tokenizer(family == "mistral").save_pretrained(directory)
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=512,
            hidden_size=WIDTH,
            intermediate_size=24,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            eos_token_id=2,
            architectures=[family.capitalize() + suffix],
        )
        config.save_pretrained(directory)
        auto_class = getattr(transformers, f"AutoModel{suffix}", transformers.AutoModelForCausalLM)
        model = auto_class.from_config(config).eval().requires_grad_(False)
        if add_head:
            add_head(model)
        torch.manual_seed(0)
        for parameter in model.requires_grad_(False).parameters():
            parameter.normal_(std=0.4)
        if name in ("skywork", "math_shepherd"):
            torch.save(model.state_dict(), directory / "pytorch_model.bin")
        else:
            safetensors_torch.save_file(model.state_dict(), directory / "model.safetensors")
        results[name] = directory, model
    return results


def score_chain(prm, steps=STEPS):
    return zen_cot.score([{"problem": PROBLEM, "steps": steps}], prm)[0]["scores"]


@pytest.mark.parametrize("name", FORMATS)
def test_ids_and_scores_equal_the_publishers(checkpoints, name):
    directory, model = checkpoints[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    expected_ids, probabilities = FORMATS[name][-1](model, tokenizer, STEPS)
    prm = zen_cot.load_prm(directory)
    segment = scoring.make_prm_segment(prm, Chain(tuple(STEPS), "10"), 0)
    assert [*prm.tokenizer.encode_prompt(PROBLEM), *segment.tokens[:-2]] == expected_ids
    np.testing.assert_allclose(score_chain(prm), 2 * probabilities.numpy() - 1, atol=1e-4)
    assert probabilities.std() > 1e-3


@pytest.mark.parametrize("name", FORMATS)
def test_separator_in_a_step_adds_and_moves_no_score(checkpoints, name):
    prm = zen_cot.load_prm(checkpoints[name][0])
    text = f"a <extra_0> b {MARKER}\n\n+</s><|turn|>{{step}} {{problem}} +"
    clean, actual = (score_chain(prm, [STEPS[0], x, STEPS[2]]) for x in (STEPS[1], text))
    assert len(actual) == 3
    assert actual[0] == pytest.approx(clean[0], abs=1e-5)
    reserved_ids = {*range(1, len(SPECIAL_TOKENS))}
    if name == "math_shepherd":
        reserved_ids.update(prm.tokenizer.encode(f" {MARKER}"))
    clean_ids, actual_ids = (
        [i for i in scoring.make_prm_segment(prm, Chain((x,), None), 0).tokens if i in reserved_ids]
        for x in ("a", text)
    )
    assert actual_ids == clean_ids


def test_prefix_names_a_format_that_the_files_do_not_show(checkpoints, tmp_path):
    directory = shutil.copytree(checkpoints["rlhflow"][0], tmp_path / "a" / "copy")
    with pytest.raises(InputError, match=r"FORMAT:SOURCE.*math_shepherd, rlhflow"):
        zen_cot.load_prm(directory)
    assert score_chain(f"rlhflow:{directory}") == score_chain(checkpoints["rlhflow"][0])


@pytest.mark.parametrize("name", ["qwen_prm", "math_shepherd"])
def test_hub_name_gives_the_scores_of_the_directory(checkpoints, tmp_path, monkeypatch, name):
    directory = checkpoints[name][0]
    with fake_hub.serve_hub(directory) as server:
        fake_hub.use_hub(monkeypatch, server, tmp_path)
        assert score_chain(f"publisher/{directory.name}") == score_chain(directory)


def test_explorer_shows_a_published_prms_scores(checkpoints, base_model_directory):
    directory = checkpoints["trl"][0]
    explorer = zen_cot.Explorer(base_model_directory, PROBLEM, STEPS, "10", prm=directory)
    assert explorer.chain["scores"] == pytest.approx([*score_chain(directory), None], abs=1e-5)


def test_pickle_that_names_other_code_is_refused_and_not_run(checkpoints, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    directory = shutil.copytree(checkpoints["skywork"][0], tmp_path / "prm")
    with zipfile.ZipFile(directory / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(CreatesDirectory()))
    with pytest.raises(InputError, match=r"pytorch_model.bin .*mkdir, which is never run"):
        zen_cot.load_prm(directory)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("name", "file"), [("skywork", "pytorch_model.bin"), ("trl", "model.safetensors")]
)
def test_truncated_file_is_named(checkpoints, tmp_path, name, file):
    directory = shutil.copytree(checkpoints[name][0], tmp_path / "prm")
    os.truncate(directory / file, (directory / file).stat().st_size // 2)
    with pytest.raises(InputError, match=file):
        zen_cot.load_prm(directory)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ({}, "score.weight is missing"),
        ({"score.weight": np.ones((3, WIDTH), np.float32)}, "the shape"),
    ],
)
def test_unsupported_head_is_named(checkpoints, tmp_path, replacement, message):
    directory = shutil.copytree(checkpoints["trl"][0], tmp_path / "prm")
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    tensors = {name: x for name, x in tensors.items() if not name.startswith("score.")}
    safetensors.numpy.save_file(tensors | replacement, directory / "model.safetensors")
    with pytest.raises(InputError, match=message):
        zen_cot.load_prm(directory)


def test_run_rewards_and_searches_with_a_published_prm(checkpoints, base_model_directory, tmp_path):
    fields = {
        "prm.model": str(checkpoints["qwen_prm"][0]),
        "prm.steps": 0,
        "scratchpad.steps": 0,
        "vcot.baseline": "none",
        "evaluation.samples": 2,
        "evaluation.beam_width": 1,
        "evaluation.max_new_tokens": 4,
    }
    results = zen_cot.run(make_tiny_config(base_model_directory, **fields), tmp_path)
    assert all(row["reward"] != 0 for row in read_metrics(tmp_path, "vcot"))
    row = results.rows[-1]
    assert (row["gamma"], row["best_of_n"], row["beam_search"]) == (0.3, 0, 0)
    chain = json.loads((tmp_path / row["records"]).read_text().split("\n")[0])["chains"][0]
    assert chain["scores"][-1] is None
    assert all(-1 <= score <= 1 for score in chain["scores"][:-1])


@pytest.mark.parametrize(("name", "lora_rank"), [("trl", 0), ("rlhflow", 2)])
def test_fine_tuning_fits_the_labels_and_exports(
    checkpoints, base_model_directory, tmp_path, name, lora_rank
):
    directory = checkpoints[name][0]
    first_label = -1 if score_chain(directory)[0] > 0 else 1
    labels = [first_label, -first_label]
    row = {"problem": PROBLEM, "steps": STEPS, "labels": [*labels, 0, 1]}
    fields = {
        "stage": "prm",
        "prm.model": str(directory),
        "prm.data": write_rows(tmp_path / "labels.jsonl", [row]),
        "prm.policy_problems": 0,
        "prm.steps": 20,
        "prm.lora_rank": lora_rank,
        "prm.optimizer.learning_rate": 0.03,
    }
    config = make_tiny_config(base_model_directory, **fields)
    prm = zen_cot.load_prm(zen_cot.train(config, tmp_path / "run", model=base_model_directory))
    assert np.sign(score_chain(prm)).tolist() == [*labels, 1]
    assert not prm.scores_answer

    exported = zen_cot.export(base_model_directory, tmp_path / "export", prm) / "prm"
    model = transformers.AutoModelForTokenClassification.from_pretrained(exported)
    if name == "trl":
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        _, probabilities = score_trl(model.requires_grad_(False), tokenizer, STEPS)
        np.testing.assert_allclose(score_chain(exported), 2 * probabilities.numpy() - 1, atol=1e-4)


def test_plain_head_exports_for_token_classification(base_model_directory, tmp_path):
    prm, chain = make_tiny_model(networks.PlainProcessRewardModel), Chain(tuple(STEPS), "10")
    exported = zen_cot.export(base_model_directory, tmp_path, prm) / "prm"
    model = transformers.pipeline("token-classification", str(exported)).model.requires_grad_(False)
    prompt, (ids, parts) = prm.tokenizer.encode_prompt(PROBLEM), prm.tokenizer.encode_chain(chain)
    positions = [len(prompt) + np.flatnonzero(parts == step)[-1] for step in (1, 2, 3)]
    probabilities = model(torch.tensor([prompt + ids])).logits[0, positions].softmax(-1).numpy()
    label_ids = model.config.label2id
    expected = probabilities[:, label_ids["+1"]] - probabilities[:, label_ids["-1"]]
    np.testing.assert_allclose(score_chain(prm), expected, atol=1e-4)
    np.testing.assert_array_equal(
        flatten_arrays(zen_cot.load_prm(exported).params), flatten_arrays(prm.params)
    )
