"""Selects the prompt template and the end tokens for a checkpoint."""

from pathlib import Path
from typing import Any

import numpy as np

from zen_cot.errors import InputError
from zen_cot.models.families import resolve_text_settings
from zen_cot.models.hugging_face import tokenizer_files
from zen_cot.runtime import storage
from zen_cot.text.chat_templates import ChatTemplate
from zen_cot.text.tokens import PLAIN_PROMPT, Tokenizer


def load_tokenizer(directory: Path, settings: dict[str, Any], prompt_template: str) -> Tokenizer:
    """`settings` is config.json. `prompt_template` is text, "chat", or "" for the default.

    The default is the prompt that zen_cot trained the model with, else an instruct model's chat
    template, else `PLAIN_PROMPT`.
    """
    settings = resolve_text_settings(settings)
    tokenizer = Tokenizer(
        tokenizer_files.read_definition(directory, settings),
        _read_end_ids(directory, settings),
        settings.get("prompt_template", PLAIN_PROMPT),
    )
    if prompt_template not in ("", "chat"):
        return tokenizer.with_prompt(prompt_template)
    is_trained = "prompt_template" in settings
    is_chat_trained = settings.get("uses_chat_template")
    requires_chat = prompt_template or is_chat_trained
    if is_trained and not requires_chat:
        return tokenizer
    if not (template := tokenizer_files.read_chat_template(directory, settings)):
        if requires_chat:
            raise InputError("the model has no chat template; use a prompt_template with {problem}")
        return tokenizer
    if is_chat_trained:
        return tokenizer.with_prompt(template)
    if is_trained and _is_generated_from(template, tokenizer):
        return tokenizer
    terminator, end_ids = template.find_turn_terminator(), tokenizer.end_ids
    turn_end_ids = [x for x in end_ids if (text := tokenizer.decode([x])) and text in terminator]
    # A base model may ship a template, but does not stop at the token that ends its turns.
    if terminator and not turn_end_ids and not requires_chat:
        return tokenizer
    tokenizer.end_ids = tuple(dict.fromkeys([*turn_end_ids, *end_ids]))  # Chains end in the first.
    return tokenizer.with_prompt(template.adapt_for_training())


def _is_generated_from(template: ChatTemplate, tokenizer: Tokenizer) -> bool:
    """Returns whether `template` merely reproduces the prompt that was saved with it."""
    rendered = template.render_prompt("{problem}")
    expected = tokenizer.export_chat_template().render_prompt("{problem}")
    return rendered.replace(" ", "") == expected.replace(" ", "")  # BOS may precede a prefix space.


def _read_end_ids(directory: Path, settings: dict[str, Any]) -> list[int]:
    sources = [settings, *map(storage.read_json, directory.glob("generation_config.json"))]
    values = [x["eos_token_id"] for x in sources if x.get("eos_token_id") not in (None, [])]
    if not values:
        raise InputError("config.json has no eos_token_id")
    end_ids = np.hstack(values).tolist()
    if not all(isinstance(x, int) and x >= 0 for x in end_ids):
        raise InputError(f"eos_token_id={end_ids} must be non-negative integers")
    return list(dict.fromkeys(end_ids))
