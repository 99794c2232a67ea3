"""Text to token ids and back, and which step each token belongs to."""

import copy
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from zen_cot.errors import InputError
from zen_cot.text import chat_templates, scratchpad, step_map
from zen_cot.text.chains import Chain
from zen_cot.text.chat_templates import ChatTemplate

PLAIN_PROMPT = "{problem}\n"
_MAX_CACHED_PROMPTS = 1 << 15


class Tokenizer:
    """A `tokenizer.json`, the ids that end a completion, and the prompt template.

    A prompt is encoded whole. Special tokens are recognised in its template only; in all other
    text their spellings are encoded as text.
    """

    def __init__(
        self,
        definition: str,
        end_ids: Sequence[int],
        prompt_template: str = PLAIN_PROMPT,
        examples: str = "",
        chat_template: ChatTemplate | None = None,
    ) -> None:
        """With `examples`, the tokens that precede a problem are in `preamble`, not in its ids.

        `chat_template` renders prompts if given, and `prompt_template` is then its rendering of
        "{problem}". As in `transformers`, no BOS token is added to its output.
        """
        self.definition = definition
        self.end_ids = tuple(end_ids)
        self._prompt_backend = parse_definition(definition)
        self._text_backend = _build_text_backend(self._prompt_backend)
        self.size = self._prompt_backend.get_vocab_size()
        added_tokens = self._prompt_backend.get_added_tokens_decoder()
        self._special_ids = {index for index, token in added_tokens.items() if token.special}
        self._default_bos_ids = _find_bos_ids(self._prompt_backend)
        self._prompt_backend.post_processor = None  # It may trim the offsets of special tokens.
        self._set_prompt(prompt_template, examples, chat_template)

    def with_prompt(self, template: str | ChatTemplate) -> "Tokenizer":
        """Returns a copy with another prompt template, without parsing the vocabulary again."""
        tokenizer = copy.copy(self)
        if isinstance(template, ChatTemplate):
            tokenizer._set_prompt(template.render_prompt("{problem}"), "", template)
        else:
            tokenizer._set_prompt(template, "", None)
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """Encodes text that continues a sequence, so without a BOS token or a prefix space."""
        return self._text_backend.encode(text, add_special_tokens=False).ids

    def encode_with_spans(self, text: str) -> tuple[list[int], np.ndarray]:
        """Returns `encode(text)`, and each token's start and end character offsets."""
        encoding = self._text_backend.encode(text, add_special_tokens=False)
        return encoding.ids, np.array(encoding.offsets, int).reshape(-1, 2)

    @functools.cached_property
    def line_breaks(self) -> np.ndarray:
        """The number of newline characters in each token."""
        ids = [[token] for token in range(self.size)]
        return np.array([text.count("\n") for text in self._text_backend.decode_batch(ids)])

    def decode(self, ids: Sequence[int]) -> str:
        """An invalid or incomplete UTF-8 sequence becomes U+FFFD, and changes no other text."""
        decode_ids = functools.partial(self._text_backend.decode, skip_special_tokens=False)
        text = decode_ids(ids)
        if "\ufffd" not in text:
            return text
        # The backend replaces every byte in a run of byte-fallback tokens if one is invalid. That
        # would erase line breaks, and a prefix of `ids` could decode to more text than all of them.
        return "".join(
            bytes(self._fallback_bytes[x] for x in run).decode(errors="replace")
            if is_byte_run
            else decode_ids(list(run))
            for is_byte_run, run in itertools.groupby(ids, self._fallback_bytes.__contains__)
        )

    def encode_prompt(self, problem: str) -> list[int]:
        """Cached: a step needs a prompt to check its length, to sample, to score and to train."""
        if problem not in self._prompt_cache:
            if len(self._prompt_cache) == _MAX_CACHED_PROMPTS:
                self._prompt_cache.clear()
            self._prompt_cache[problem] = np.array(self._encode_new_prompt(problem), np.int32)
        return self._prompt_cache[problem].tolist()

    def encode_chain(self, chain: Chain) -> tuple[list[int], np.ndarray]:
        """Returns the chain's ids with the end token, and the part index of each.

        With L steps, part 0 is the opening tag, 1 to L the steps, L + 1 the answer and L + 2
        the end token.
        """
        parts = scratchpad.render_parts(chain)
        parts[0] = self.remove_prefill(parts[0])
        ids, spans = self.encode_with_spans("".join(parts))
        ends = np.cumsum([len(part) for part in parts])
        starts = [*spans[:, 0].tolist(), ends[-1]]
        indices = step_map.map_tokens_to_parts(len(starts), starts.__getitem__, ends.tolist())
        return [*ids, self.end_ids[0]], indices

    def remove_prefill(self, chain_text: str) -> str:
        """Removes the opening `<think>` tag if the prompt ends with it."""
        return chain_text.removeprefix(self._prefill)

    def restore_prefill(self, completion_text: str) -> str:
        """Inverts `remove_prefill`, unless the model repeated the tag itself."""
        if completion_text.startswith("<think>"):
            return completion_text
        return self._prefill + completion_text

    def export_chat_template(self) -> ChatTemplate:
        """Returns a template whose prompt for one user message has the ids of `encode_prompt`."""
        if self.chat_template:
            return self.chat_template
        start, text = self.decode(self._bos_ids), self._before + "a"
        # SentencePiece may add its prefix space at the start of the text only, not after BOS.
        if self._encode_template(start + text) != self._bos_ids + self._encode_template(text):
            start += " "
        end = self.decode(self.end_ids[:1])
        return ChatTemplate(chat_templates.build_source(start, self._before, self._after, end), {})

    @functools.cached_property
    def _fallback_bytes(self) -> dict[int, int]:
        """The byte of each token id such as that of `<0x0A>`."""
        ids = (self._text_backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return {token: byte for byte, token in enumerate(ids) if token is not None}

    def _set_prompt(
        self, prompt_template: str, examples: str, chat_template: ChatTemplate | None
    ) -> None:
        if prompt_template.count("{problem}") != 1:
            name = "the rendered chat_template " if chat_template else "prompt_template="
            raise InputError(f"{name}{prompt_template!r} needs one {{problem}}")
        self.prompt_template, self.chat_template = prompt_template, chat_template
        self._prompt_cache: dict[str, np.ndarray] = {}
        self._before, self._after = prompt_template.split("{problem}")
        bos_ids = self._default_bos_ids
        has_bos = self._encode_template(self._before)[: len(bos_ids)] == bos_ids
        self._bos_ids = [] if chat_template or has_bos else bos_ids
        # The part of the chain's opening tag that the prompt already contains.
        open_tag = chat_templates.OPEN_THINK_TAG.search(self._after)
        self._prefill = "<think>" + "\n" * ("\n" in open_tag[0]) if open_tag else ""
        # A trailing space belongs to the problem's first token.
        self._separator = " " * examples.endswith(" ")
        self.preamble: tuple[int, ...] = ()
        if examples:
            shared_text = self._before + examples.removesuffix(" ")
            self.preamble = (*self._bos_ids, *self._encode_prompt_text(shared_text, after=""))

    def _encode_new_prompt(self, problem: str) -> list[int]:
        if self.preamble:
            text = self._separator + problem + self._after
            return self._encode_prompt_text(text, self._after, is_continuation=True)
        if self.chat_template:
            return self._encode_prompt_text(self.chat_template.render_prompt(problem), self._after)
        text = self._before + problem + self._after
        return self._bos_ids + self._encode_prompt_text(text, self._after)

    def _encode_template(self, text: str) -> list[int]:
        return self._prompt_backend.encode(text, add_special_tokens=False).ids

    def _encode_prompt_text(
        self, text: str, after: str, is_continuation: bool = False
    ) -> list[int]:
        """Encodes `text`, with special tokens only where it matches `self._before` or `after`."""
        encoding = self._prompt_backend.encode(text, add_special_tokens=False)
        ids = encoding.ids
        if self._special_ids.isdisjoint(ids) and not is_continuation:
            return ids
        offsets = encoding.offsets
        problem_start = 0 if is_continuation else _count_common_prefix(text, self._before)
        problem_end = len(text) - _count_common_prefix(text[::-1], after[::-1])
        special_indices = [index for index, token in enumerate(ids) if token in self._special_ids]
        left = [index for index in special_indices if offsets[index][0] < problem_start]
        right = [index for index in special_indices[len(left) :] if offsets[index][1] > problem_end]
        if len(left) + len(right) == len(special_indices) and not is_continuation:
            return ids
        # Special tokens delimit pre-tokenization, so the span between two is encoded independently.
        first, last = left[-1] + 1 if left else 0, right[0] if right else len(ids)
        span = text[offsets[left[-1]][1] if left else 0 : offsets[last][0] if right else None]
        has_prefix_space = self.decode(ids[first:last]).startswith(" ") and not is_continuation
        if has_prefix_space and not span.startswith(" "):
            span = " " + span
        return ids[:first] + self.encode(span) + ids[last:]


def parse_definition(definition: str) -> tokenizers.Tokenizer:
    """Returns the backend for a `tokenizer.json`, with truncation and padding disabled."""
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"tokenizer.json cannot be read: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    return backend


def _count_common_prefix(first: str, second: str) -> int:
    if first.startswith(second):
        return len(second)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), len(first))


def _find_bos_ids(backend: tokenizers.Tokenizer) -> list[int]:
    """Returns the ids that the post-processor prepends, without any that it appends."""
    encoding = backend.encode("a")
    return encoding.ids[: sum(itertools.takewhile(bool, encoding.special_tokens_mask))]


def _build_text_backend(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Returns a backend that adds and strips no whitespace, and matches no special token.

    It shares the vocabulary of `backend`, which is slow to parse.
    """
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    for component in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(pipeline, component, getattr(backend, component))
    definition = json.loads(pipeline.to_str(), object_hook=_disable_prefix_space)
    text_backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    text_backend.model, text_backend.post_processor = backend.model, backend.post_processor
    text_backend.add_tokens([x for _, x in sorted(backend.get_added_tokens_decoder().items())])
    text_backend.encode_special_tokens = True
    return text_backend


def _disable_prefix_space(component: dict[str, Any]) -> dict[str, Any]:
    if component.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    overrides = {
        "prepend_scheme": "never",  # Metaspace.
        "add_prefix_space": False,  # ByteLevel.
        "start": 0,  # The Strip decoder.
        "strip_left": False,  # The Strip normalizer.
        "strip_right": False,
    }
    return {name: overrides.get(name, value) for name, value in component.items()}
