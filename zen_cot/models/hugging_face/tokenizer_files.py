"""Reads a checkpoint's tokenizer and chat template as `transformers.AutoTokenizer` does."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from zen_cot.errors import InputError
from zen_cot.models.families import FAMILIES
from zen_cot.runtime import storage
from zen_cot.text import tokens
from zen_cot.text.chat_templates import ChatTemplate

FILE_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_GENERIC_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend", "PythonBackend")
_END_OF_TEXT_TOKENS = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
_SENTENCEPIECE_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# These classes take only the vocabulary, merges and post-processor from tokenizer.json.
_DEFAULT_TOKENS: dict[str, dict[str, Any]] = {
    "GPT2Tokenizer": _END_OF_TEXT_TOKENS,
    "GPTNeoXTokenizer": _END_OF_TEXT_TOKENS | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": _END_OF_TEXT_TOKENS | {"bos_token": None, "pad_token": "<|endoftext|>"},
    "LlamaTokenizer": _SENTENCEPIECE_TOKENS,
    "CodeLlamaTokenizer": _SENTENCEPIECE_TOKENS,
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in "unk bos eos pad mask".split()},
}
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_definition(directory: Path, model_settings: dict[str, Any]) -> str:
    """Returns tokenizer.json with the changes that `tokenizer_class` and added tokens imply."""
    if not (directory / "tokenizer.json").exists():
        raise InputError("tokenizer.json is missing; no other vocabulary format is supported")
    definition = (directory / "tokenizer.json").read_text("utf-8-sig")
    if "prompt_template" in model_settings:  # zen_cot saved the definition that it trained with.
        return definition
    settings = _read_settings(directory, model_settings)
    if settings.get("split_special_tokens"):
        raise InputError("split_special_tokens=True is not supported")
    class_name = _resolve_class(settings, model_settings)
    if class_name not in (*_GENERIC_CLASSES, *_DEFAULT_TOKENS):
        raise InputError(
            f"tokenizer_class={class_name!r} is not supported; set it to PreTrainedTokenizerFast "
            "in tokenizer_config.json to use tokenizer.json unchanged"
        )
    backend = tokens.parse_definition(definition)
    added_tokens = _read_added_tokens(directory, settings, backend)
    is_byte_level_llama = class_name == "LlamaTokenizer" and '"ByteLevel"' in definition
    if class_name in _DEFAULT_TOKENS and not is_byte_level_llama:
        backend = _rebuild_backend(backend, class_name, settings)
    backend.add_tokens(added_tokens)
    known_tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
    extra_tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    extra_tokens = extra_tokens if isinstance(extra_tokens, list) else []
    for token in map(_parse_token, [*_select_named_tokens(settings).values(), *extra_tokens]):
        if token.content not in known_tokens:
            backend.add_special_tokens([token])
    return _limit_special_tokens(backend, model_settings["vocab_size"]).to_str()


def read_chat_template(directory: Path, model_settings: dict[str, Any]) -> ChatTemplate | None:
    settings = _read_settings(directory, model_settings)
    source = settings.get("chat_template")
    if (file := directory / "chat_template.jinja").exists():
        source = file.read_text("utf-8-sig")
    source = source or _read_optional_json(directory / "chat_template.json").get("chat_template")
    if not source:
        return None
    if isinstance(source, list):
        source = {x.get("name"): x.get("template") for x in source if isinstance(x, dict)}
    if isinstance(source, dict):
        source = source.get("default")
    if not isinstance(source, str):
        raise InputError('chat_template must be a string, or include a template named "default"')
    return ChatTemplate(source, read_special_tokens(directory, model_settings))


def read_special_tokens(directory: Path, model_settings: dict[str, Any]) -> dict[str, str]:
    """Returns the text of `bos_token`, `eos_token` and the other named tokens."""
    named_tokens = _select_named_tokens(_read_settings(directory, model_settings))
    return {name: _parse_token(token).content for name, token in named_tokens.items()}


def _limit_special_tokens(backend: tokenizers.Tokenizer, vocab_size: int) -> tokenizers.Tokenizer:
    """Removes the special tokens that have no embedding, such as a text-only Gemma 3's image token.

    `transformers` keeps them, and fails when one occurs.
    """
    if backend.get_vocab_size() <= vocab_size:
        return backend
    definition = json.loads(backend.to_str())
    definition["added_tokens"] = [
        x for x in definition["added_tokens"] if x["id"] < vocab_size or not x["special"]
    ]
    return tokens.parse_definition(json.dumps(definition))


def _read_optional_json(file: Path) -> dict[str, Any]:
    return storage.read_json(file) if file.exists() else {}


def _read_settings(directory: Path, model_settings: dict[str, Any]) -> dict[str, Any]:
    """Returns tokenizer_config.json, merged with its class's defaults and the legacy token map."""
    settings = _read_optional_json(directory / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _read_optional_json(directory / "special_tokens_map.json")
    if isinstance(extra_tokens := settings.get("extra_special_tokens"), dict):
        settings |= extra_tokens
    return _DEFAULT_TOKENS.get(_resolve_class(settings, model_settings), {}) | settings


def _resolve_class(settings: dict[str, Any], model_settings: dict[str, Any]) -> str:
    family = FAMILIES.get(str(model_settings.get("model_type")))
    declared = settings.get("tokenizer_class") or model_settings.get("tokenizer_class") or ""
    if family and (family.ignores_declared_tokenizer or not declared):
        return family.tokenizer_class
    return str(declared).removesuffix("Fast")


def _select_named_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if name.endswith("_token") and value and isinstance(value, str | dict)
    }


def _parse_token(value: Any) -> tokenizers.AddedToken:
    if not isinstance(value, dict):
        return tokenizers.AddedToken(value, special=True)
    flags = {name: value[name] for name in _TOKEN_FLAGS if name in value}
    return tokenizers.AddedToken(value.get("content", ""), **flags)


def _read_added_tokens(
    directory: Path, settings: dict[str, Any], backend: tokenizers.Tokenizer
) -> list[tokenizers.AddedToken]:
    """Returns the added tokens in id order. `added_tokens_decoder` overrides the other sources."""
    if "added_tokens_decoder" in settings:
        entries = dict(settings["added_tokens_decoder"]).items()
        tokens_by_id = {int(index): _parse_token(value) for index, value in entries}
    else:
        entries = _read_optional_json(directory / "added_tokens.json").items()
        tokens_by_id = {index: tokenizers.AddedToken(content) for content, index in entries}
        tokens_by_id |= backend.get_added_tokens_decoder()
    return [token for _, token in sorted(tokens_by_id.items())]


def _rebuild_backend(
    stored: tokenizers.Tokenizer, class_name: str, settings: dict[str, Any]
) -> tokenizers.Tokenizer:
    """Returns the pipeline that `class_name` builds around the stored vocabulary."""
    model, is_gemma = stored.model, class_name == "GemmaTokenizer"
    is_sentencepiece = is_gemma or class_name.endswith("LlamaTokenizer")
    if not isinstance(model, tokenizers.models.BPE):
        raise InputError(f"tokenizer_class={class_name!r} requires a BPE model in tokenizer.json")
    model.dropout, model.unk_token, model.ignore_merges = None, None, False
    model.byte_fallback = model.fuse_unk = is_sentencepiece
    backend = tokenizers.Tokenizer(model)
    if class_name != "GPTNeoXTokenizer":
        backend.post_processor = stored.post_processor
    if class_name in ("GPTNeoXTokenizer", "Qwen2Tokenizer"):
        backend.normalizer = normalizers.NFC()
    add_prefix_space = settings.get("add_prefix_space")
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if is_gemma:
        model.unk_token = _parse_token(settings["unk_token"]).content
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.decoder = decoders.Sequence(stages)
        return backend
    if is_sentencepiece:
        is_legacy = class_name == "LlamaTokenizer" and settings.get("legacy")
        scheme = "never" if add_prefix_space is False else "always" if is_legacy else "first"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        if scheme != "never":
            stages.append(decoders.Strip(" ", 1))
        backend.decoder = decoders.Sequence(stages)
        return backend
    is_qwen = class_name == "Qwen2Tokenizer"
    byte_level = pre_tokenizers.ByteLevel(bool(add_prefix_space), use_regex=not is_qwen)
    split = pre_tokenizers.Split(tokenizers.Regex(_QWEN2_PATTERN), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level]) if is_qwen else byte_level
    backend.decoder = decoders.ByteLevel()
    return backend
