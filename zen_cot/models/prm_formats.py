"""The table of published PRM formats: how each is recognised, its input, and its head."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from zen_cot.errors import InputError
from zen_cot.models.hugging_face import tokenizer_files
from zen_cot.text.chat_templates import ChatTemplate
from zen_cot.text.step_templates import StepTemplate
from zen_cot.text.tokens import Tokenizer

_QWEN_SYSTEM_PROMPT = "Please reason step by step, and put your final answer within \\boxed{}."

_Input = tuple[str, StepTemplate]  # The prompt template, and the template of the steps.


class Checkpoint(NamedTuple):
    directory: Path
    settings: dict[str, Any]  # config.json.
    tokenizer: Tokenizer  # Its prompt is the problem alone.


class PrmFormat(NamedTuple):
    read_input: Callable[[Checkpoint], _Input]
    # The checkpoint's linear layers, by our module name. Without any, the language model's head
    # gives the logits of `-` and `+`.
    layers: Mapping[str, str] = {}
    architecture_pattern: str = ""  # Matches config.json's `architectures`.
    name_pattern: str = ""  # Matches the hub name or the path, where the files do not suffice.


def _read_qwen_input(checkpoint: Checkpoint) -> _Input:
    template = _read_chat_template(checkpoint)
    prompt = template.render(["{problem}"], system=_QWEN_SYSTEM_PROMPT)
    return prompt, StepTemplate("{step}", "{step}", marker="<extra_0>")


def _make_separator_reader(after_problem: str, separator: str) -> Callable[[Checkpoint], _Input]:
    def read_input(checkpoint: Checkpoint) -> _Input:
        bos = tokenizer_files.read_special_tokens(*checkpoint[:2]).get("bos_token", "")
        if checkpoint.tokenizer.encode_prompt(""):  # The tokenizer adds it.
            bos = ""
        step = "{step}" + separator
        return f"{bos}{{problem}}{after_problem}", StepTemplate(step, step, encodes_apart=True)

    return read_input


def _read_shepherd_input(checkpoint: Checkpoint) -> _Input:
    step = "Step {number}: {step}"
    return "{problem}", StepTemplate(f" {step}", f"\n{step}", marker="\u043a\u0438")


def _read_rlhflow_input(checkpoint: Checkpoint) -> _Input:
    """Each step is a user's turn, answered by `+`. The first turn begins with the problem."""
    template = _read_chat_template(checkpoint)
    first_turn = template.render(["{problem}", "+"])
    before, after = first_turn.split("{problem}")
    next_turn = template.render(["{problem}", "+", "{step}", "+"]).removeprefix(first_turn)
    return before + "{problem}", StepTemplate(" {step}" + after, next_turn, predicted_text="+")


def _read_chat_template(checkpoint: Checkpoint) -> ChatTemplate:
    if not (template := tokenizer_files.read_chat_template(*checkpoint[:2])):
        raise InputError("the PRM's format needs the chat_template in tokenizer_config.json")
    return template


# The first format whose patterns both match is chosen.
PRM_FORMATS = {
    "qwen_prm": PrmFormat(
        _read_qwen_input,
        {"step_hidden": "score.0", "step_label": "score.2"},
        "ForProcessRewardModel",
    ),
    "skywork": PrmFormat(
        _make_separator_reader("\n", "\n"),
        {"step_label": "v_head.summary"},
        "ForPrmModel",
    ),
    "trl_paragraphs": PrmFormat(
        _make_separator_reader("", "\n\n"),
        {"step_label": "score"},
        "ForTokenClassification",
        r"Qwen2\.5-Math-[\d.]+B-Instruct-PRM-0\.2",  # HuggingFaceH4's.
    ),
    "trl": PrmFormat(
        _make_separator_reader("", "\n"), {"step_label": "score"}, "ForTokenClassification"
    ),
    "math_shepherd": PrmFormat(_read_shepherd_input, {}, "ForCausalLM", r"shepherd"),
    "rlhflow": PrmFormat(_read_rlhflow_input, {}, "ForCausalLM", r"rlhflow|PRM-\w+-Data"),
}


def split_source(source: Any) -> tuple[str, Any]:
    """Splits `FORMAT:SOURCE`. The format is "" if `source` names none."""
    name, _, rest = source.partition(":") if isinstance(source, str) else ("", "", "")
    return (name, rest) if name in PRM_FORMATS and rest else ("", source)


def detect_format(source: str, settings: Mapping[str, Any]) -> str:
    """Returns a key of `PRM_FORMATS`, or "". `settings` is config.json."""
    # Only the last two components, as in a hub name: the directories above say nothing.
    name = "/".join(Path(source).parts[-2:])
    for format_name, entry in PRM_FORMATS.items():
        has_architecture = re.search(entry.architecture_pattern, str(settings.get("architectures")))
        if has_architecture and re.search(entry.name_pattern, name, re.IGNORECASE):
            return format_name
    # Skywork's 7B model declares a plain language model.
    return "skywork" if re.search("skywork.*prm", name, re.IGNORECASE) else ""
