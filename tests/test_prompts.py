"""Prompt ids and chat templates against `transformers`, on tokenizers that the tests train."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

import zen_cot
from zen_cot import InputError
from zen_cot.attribution import masking
from zen_cot.inference import rollouts
from zen_cot.inference.sampler import Completion
from zen_cot.models import pretrained, saving
from zen_cot.models.hugging_face import tokenizer_files
from zen_cot.text import chat_templates, scratchpad
from zen_cot.text.chains import Chain, Problem

transformers = pytest.importorskip("transformers")

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|turn|>", "<|stop|>"]
BOS_ID, EOS_ID, STOP_ID = 1, 2, 4
CHAIN = Chain(("2 + 3 = 5", "So 5."), "5")
PROBLEMS = ["How many?", "Add  12 and 3.", "\nTwo lines:\n\n4 <b>'cafe\u0301'</b>? ", "{problem}"]
MISTRAL = {"family": "mistral", "tokenizer_class": "LlamaTokenizer", "legacy": True}
GEMMA = {"family": "gemma2", "tokenizer_class": "GemmaTokenizer", "eos_token": "</s>"}
CONVERSATION = [
    {"role": role, "content": f"The {role} message {index}."}
    for index, role in enumerate(["system", "user", "assistant", "user"])
]


def build_template(content="m.content", prefix="", reply_prefix=""):
    return (
        f"{prefix}{{% for m in messages %}}\n"
        f"<|turn|>{{{{ m.role }}}}\n{{{{ {content} }}}}<|stop|>\n"
        "  {% endfor %}\n"
        f"{{% if add_generation_prompt %}}<|turn|>assistant\n{reply_prefix}{{% endif %}}\n"
    )


TEMPLATES = {
    "basic": build_template(),
    "bos": build_template(prefix="{{ bos_token }}"),
    "trim": build_template("m.content | trim"),
    "tojson": build_template("m | tojson"),
    "date": build_template(prefix="Year {{ strftime_now('%Y') }}\n"),
    "extensions": build_template(
        prefix="{% for m in messages %}{% generation %}!{% endgeneration %}{% break %}{% endfor %}"
        "{% if tools is not none %}{{ raise_exception('no tools') }}{% endif %}"
    ),
    "all extensions": build_template(
        prefix="{% if strftime_now is defined %}{{ strftime_now('%Y') }}{% endif %}"
        "{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% endif %}\n"
        "  {%- generation -%} {{ loop.index }} {%- endgeneration %}\n{% endfor %}"
    ),
    "open think": build_template(reply_prefix="<think>\n"),
    "optional think": build_template(
        reply_prefix="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    ),
    "empty think": build_template(reply_prefix="<think>\n\n</think>\n\n"),
}


def add_byte_fallback(backend):
    """As in Mistral's vocabulary, a newline exists only as a byte."""
    definition = json.loads(backend.to_str())
    vocab = definition["model"]["vocab"]
    vocab["\r"] = vocab.pop("\n")
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    definition["model"]["byte_fallback"] = True
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*stages, decoders.Strip(" ", 1)])
    return backend


def train_backend(style):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    corpus = [
        *PROBLEMS,
        "Question: How many?\nAnswer: user assistant",
        scratchpad.render_chain(CHAIN),
    ]
    if style == "byte level":
        split = pre_tokenizers.Split(tokenizers.Regex(r" ?\w+| ?[^\s\w]+\n*|\s+"), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
        backend.decoder, alphabet = decoders.ByteLevel(), byte_level.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        corpus = [line for text in corpus for line in text.split("\n")]
        backend.decoder, alphabet = decoders.Metaspace(), ["\n", *map(chr, range(33, 127))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet
    )
    backend.train_from_iterator(corpus, trainer)
    if style == "prepend":
        stages = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(stages), None
        stages = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(stages)
    if style == "byte fallback":
        backend = add_byte_fallback(backend)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", BOS_ID), ("</s>", EOS_ID)]
    )
    return backend


@pytest.fixture
def write_checkpoint(base_model_directory, tmp_path):
    """Returns a function that writes a checkpoint as if zen_cot had not saved it."""

    def write_files(
        style="byte level", end_ids=(EOS_ID, STOP_ID), family="qwen3", **tokenizer_settings
    ):
        directory = shutil.copytree(base_model_directory, tmp_path / "checkpoint")
        (directory / "generation_config.json").unlink()
        settings = json.loads((directory / "config.json").read_text())
        settings |= {"eos_token_id": end_ids, "model_type": family}
        if style == "byte fallback":
            settings["vocab_size"] = 1000
        del settings["prompt_template"]
        (directory / "config.json").write_text(json.dumps(settings))
        train_backend(style).save(str(directory / "tokenizer.json"))
        defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
        (directory / "tokenizer_config.json").write_text(json.dumps(defaults | tokenizer_settings))
        return directory

    return write_files


def load_tokenizer(directory, prompt_template=""):
    return pretrained.load_metadata(directory, prompt_template).tokenizer


def load_reference(directory):
    return transformers.AutoTokenizer.from_pretrained(directory)


def encode_with_chat_template(reference, problem):
    messages = [{"role": "user", "content": problem}]
    return reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def render_conversation(directory):
    reference = load_reference(directory)
    return reference.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("style", "settings"),
    [
        ("byte level", {}),
        ("byte level", {"add_bos_token": False, "add_eos_token": False}),
        ("byte level", {"tokenizer_class": "GPT2Tokenizer"}),
        ("byte level", {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}),
        ("byte level", {"tokenizer_class": "GPTNeoXTokenizer"}),
        ("byte level", {"tokenizer_class": "LlamaTokenizerFast", "family": "llama"}),
        ("byte level", {"tokenizer_class": None}),
        ("byte level", {"tokenizer_class": None, "family": "llama"}),
        ("byte level", {"family": "qwen2"}),
        ("byte level", {"added_tokens_decoder": {"450": {"content": "many", "special": False}}}),
        ("metaspace", {}),
        ("prepend", {}),
        ("prepend", {"tokenizer_class": "LlamaTokenizer"}),
        ("prepend", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("prepend", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("prepend", {"tokenizer_class": "CodeLlamaTokenizer"}),
        ("prepend", MISTRAL),
        ("byte fallback", MISTRAL),
        ("byte fallback", GEMMA),
        ("byte fallback", GEMMA | {"tokenizer_class": None, "family": "gemma3_text"}),
    ],
    ids=str,
)
def test_prompt_ids_equal_the_reference(write_checkpoint, style, settings):
    directory = write_checkpoint(style, chat_template=TEMPLATES["basic"], **settings)
    reference = load_reference(directory)
    chat, plain = load_tokenizer(directory), load_tokenizer(directory, "{problem}\n")
    for problem in PROBLEMS:
        assert chat.encode_prompt(problem) == encode_with_chat_template(reference, problem)
        expected = [x for x in reference(problem + "\n").input_ids if x != EOS_ID]
        assert plain.encode_prompt(problem) == expected
    chain_ids = plain.encode_chain(CHAIN)[0][:-1]
    assert plain.decode(chain_ids) == scratchpad.render_chain(CHAIN)


@pytest.mark.parametrize("settings", [MISTRAL, GEMMA], ids=["mistral", "gemma"])
def test_byte_fallback_tokens_map_to_their_steps(write_checkpoint, settings):
    """Multi-byte characters share a run of byte tokens with the newline that ends their step."""
    tokenizer = load_tokenizer(write_checkpoint("byte fallback", **settings))
    chain = Chain(("4 = √16 ∎", f"{scratchpad.MASK}\n𝜋 😀", "So 5."), "5")
    text, (ids, parts) = scratchpad.render_chain(chain), tokenizer.encode_chain(chain)
    part_texts = [tokenizer.decode(np.array(ids)[parts == part].tolist()) for part in range(5)]
    assert part_texts == scratchpad.render_parts(chain)
    assert tokenizer.line_breaks[ids].sum() == text.count("\n")
    completion = Completion(ids, True)
    rollout = rollouts.Rollout(Problem("p"), completion, text, chain, True, False, True, tokenizer)
    assert rollout.compute_step_indices().tolist() == np.clip(parts - 1, 0, 3).tolist()
    for count in range(len(ids)):
        assert text.startswith(tokenizer.decode(ids[:count]).removesuffix("\ufffd"))
    assert tokenizer.decode(tokenizer.encode("√")[:2] + tokenizer.encode("\n")) == "\ufffd\n"


def test_special_token_without_an_embedding_is_removed(write_checkpoint):
    directory = write_checkpoint("byte fallback", **GEMMA)
    backend = train_backend("byte fallback")
    vocab_size = backend.get_vocab_size()
    backend.add_special_tokens(["<image_soft_token>"])
    backend.save(str(directory / "tokenizer.json"))
    settings = json.loads((directory / "config.json").read_text()) | {"vocab_size": vocab_size}
    (directory / "config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(directory)
    assert tokenizer.size == vocab_size
    assert max(tokenizer.encode_prompt("<image_soft_token>")) < vocab_size


def test_smollm2_prompt_ids_equal_the_reference(smollm2):
    tokenizer, reference = load_tokenizer(smollm2), load_reference(smollm2)
    for problem in PROBLEMS:
        assert tokenizer.encode_prompt(problem) == reference(problem + "\n").input_ids


@pytest.mark.parametrize("style", ["byte level", "metaspace", "prepend"])
@pytest.mark.parametrize("template", ["", "{problem}\n"])
def test_special_token_spelling_in_a_problem_stays_text(write_checkpoint, style, template):
    tokenizer = load_tokenizer(write_checkpoint(style, chat_template=TEMPLATES["trim"]), template)
    problem = "Is <|stop|> or <s> text?"
    ids, placeholder_ids = tokenizer.encode_prompt(problem), tokenizer.encode_prompt("How many?")
    special_ids = range(len(SPECIAL_TOKENS))
    assert [x for x in ids if x in special_ids] == [x for x in placeholder_ids if x in special_ids]
    assert tokenizer.decode(ids) == tokenizer.decode(placeholder_ids).replace("How many?", problem)


@pytest.mark.parametrize("style", ["byte level", "metaspace", "prepend"])
def test_few_shot_prompt_and_stop_token_match_the_whole_text(write_checkpoint, style):
    directory = write_checkpoint(style)
    examples = [Problem("How many?", "5", CHAIN)]
    tokenizer = rollouts.add_few_shot_examples(
        pretrained.load_metadata(directory), examples
    ).tokenizer
    text = rollouts.format_few_shot_text(examples) + "Add 3.\nAnswer:"
    expected = load_reference(directory)(text).input_ids[:-1]
    assert [*tokenizer.preamble, *tokenizer.encode_prompt("Add 3.")] == expected
    next_question = load_reference(directory)("5\n\nQuestion", add_special_tokens=False).input_ids
    assert tokenizer.end_ids[-1] in next_question


@pytest.mark.parametrize("name", TEMPLATES)
def test_chat_template_round_trips_with_one_think_tag(write_checkpoint, tmp_path, name):
    directory = write_checkpoint(chat_template=TEMPLATES[name])
    model, reference = zen_cot.load_policy(directory), load_reference(directory)
    saving.save_model(model, tmp_path / "scratchpad")
    saving.save_model(zen_cot.load_policy(tmp_path / "scratchpad", "chat"), tmp_path / "vcot")
    export = zen_cot.export(tmp_path / "vcot", tmp_path / "export")
    exported, exported_reference = load_tokenizer(export), load_reference(export)
    for problem in PROBLEMS:
        ids = model.tokenizer.encode_prompt(problem)
        assert ids == exported.encode_prompt(problem)
        assert ids == encode_with_chat_template(exported_reference, problem)
        assert (ids == encode_with_chat_template(reference, problem)) == (name != "empty think")
    assert render_conversation(export) == render_conversation(directory)
    text = exported.decode(ids + exported.encode_chain(CHAIN)[0])
    assert text.endswith(f"assistant\n{scratchpad.render_chain(CHAIN)}<|stop|>")


def test_saved_model_keeps_the_date_of_its_prompt(write_checkpoint, tmp_path, monkeypatch):
    model = zen_cot.load_policy(write_checkpoint(chat_template=TEMPLATES["date"]))
    expected = model.tokenizer.encode_prompt("How many?")
    saving.save_model(model, tmp_path / "saved")
    monkeypatch.setattr(chat_templates, "_format_current_time", lambda pattern: "9999")
    chat_templates._compile_template.cache_clear()
    assert load_tokenizer(tmp_path / "saved").encode_prompt("How many?") == expected
    chat_templates._compile_template.cache_clear()


def test_prefilled_think_tag_is_part_of_the_parsed_chain(write_checkpoint, monkeypatch):
    policy = zen_cot.load_policy(write_checkpoint(chat_template=TEMPLATES["open think"]))
    tokenizer, problem, prompts = policy.tokenizer, Problem("How many?", "5"), []

    def make_rollout(text, start=""):
        def sample_completions(policy, batch, *args):
            prompts.extend(batch)
            return [Completion([*tokenizer.encode(text), STOP_ID], True)]

        monkeypatch.setattr(
            rollouts.sampler, "start_sampling", lambda *x: lambda: sample_completions(*x)
        )
        sampling = rollouts.sampler.Sampling(9)
        return rollouts.sample_rollouts(
            policy, zen_cot.Task(), [problem], sampling, None, starts=[start]
        )[0][0]

    assert make_rollout(scratchpad.render_chain(CHAIN).removeprefix("<think>\n")).well_formed
    assert make_rollout("Perhaps 4.\n</think>\n\nThe answer is 5.").correct
    assert make_rollout("Perhaps 5").chain.answer is None
    start = scratchpad.render_start(CHAIN.steps[:1])
    assert make_rollout(scratchpad.render_chain(CHAIN).removeprefix(start), start).well_formed
    assert tokenizer.decode(prompts[-1]).count("<think>") == 1
    encoded = masking.encode_variant(policy, CHAIN.steps, "5")
    assert tokenizer.decode(np.array(encoded.ids)[encoded.part <= 1]) == "Step 1: 2 + 3 = 5\n"


@pytest.mark.parametrize("name", ["open think", "optional think", "empty think"])
def test_judge_prompt_closes_the_think_block(write_checkpoint, name):
    tokenizer = zen_cot.load_judge(write_checkpoint(chat_template=TEMPLATES[name])).model.tokenizer
    prompt = tokenizer.decode(tokenizer.encode_prompt("How many?"))
    assert prompt.endswith("assistant\n<think>\n\n</think>\n\n")


def test_base_model_with_a_chat_template_defaults_to_the_plain_prompt(write_checkpoint):
    directory = write_checkpoint(end_ids=[EOS_ID], chat_template=TEMPLATES["basic"])
    assert load_tokenizer(directory).prompt_template == "{problem}\n"
    assert load_tokenizer(directory, "chat").prompt_template.startswith("<|turn|>user\n{problem}")


@pytest.mark.parametrize("location", ["list", "chat_template.json", "chat_template.jinja"])
def test_default_chat_template_is_found(write_checkpoint, location):
    template = TEMPLATES["basic"]
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": template}]
    directory = write_checkpoint(chat_template=named if location == "list" else None)
    if location != "list":
        content = json.dumps({"chat_template": template}) if "json" in location else template
        (directory / location).write_text(content)
    assert tokenizer_files.read_chat_template(directory, {}).source == template


@pytest.mark.parametrize("style", ["byte level", "metaspace", "prepend"])
def test_plain_prompt_export_keeps_ids_and_conversations(write_checkpoint, tmp_path, style):
    directory = write_checkpoint(style, chat_template=TEMPLATES["basic"])
    model = zen_cot.load_policy(directory, "Q: {problem}\n")
    export = zen_cot.export(model, tmp_path / "export")
    expected = model.tokenizer.encode_prompt("How many?")
    assert encode_with_chat_template(load_reference(export), "How many?") == expected
    for template in ("", "chat"):
        assert load_tokenizer(export, template).encode_prompt("How many?") == expected
    system, first, reply, second = (message["content"] for message in CONVERSATION)
    assert render_conversation(export).endswith(f"Q: {system}\n\n{first}\n{reply}</s>Q: {second}\n")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"tokenizer_class": "T5Tokenizer"}, "tokenizer_class='T5Tokenizer'"),
        ({"chat_template": [{"name": "rag", "template": "x"}]}, 'chat_template.*"default"'),
        ({"chat_template": "{{ raise_exception('needs a system') }}"}, "chat_template.*needs a"),
        ({"chat_template": "{{ 1 / 0 }}"}, "chat_template"),
    ],
)
def test_unsupported_tokenizer_setting_is_named(write_checkpoint, settings, message):
    with pytest.raises(InputError, match=message):
        zen_cot.load_policy(write_checkpoint(**settings))
