"""Loads models from Hugging Face directories: their data, and never their code."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from zen_cot.errors import InputError
from zen_cot.models import (
    checkpoint_weights,
    networks,
    prm_formats,
    provenance,
    published_prms,
    workdirs,
)
from zen_cot.models import config as decoder_config
from zen_cot.models.hugging_face import (
    hf_weights,
    hub,
    peft_adapters,
    prompts,
    tokenizer_files,
    torch_files,
    weight_files,
)
from zen_cot.models.networks import Model, Network, Policy, ProcessRewardModel, StepExtractor
from zen_cot.models.saving import CLASSIFIER_NAME, HEAD_FILE
from zen_cot.models.workdirs import POLICY_STAGES
from zen_cot.runtime import storage
from zen_cot.runtime.storage import Source
from zen_cot.text.chat_templates import ChatTemplate
from zen_cot.text.formats import CHAIN_FORMATS
from zen_cot.text.step_templates import StepEncoder, StepTemplate

EMBEDDED = Path(__file__).parent / "embedded"


def load_policy(source: Source | Model, prompt_template: str = "") -> Model:
    """Loads a work directory's latest policy, a model directory, `embedded:NAME` or a hub name.

    `prompt_template` is text around "{problem}", "chat", or "" for the model's default. A `Model`
    is not loaded again, here and below.
    """
    if isinstance(source, Model):
        return _replace_prompt(source, prompt_template)
    if checkpoint_weights.is_checkpoint(path := storage.resolve_path(source)):
        prompt_template = prompt_template or checkpoint_weights.read_prompt_template(path)
        start_model = load_policy(checkpoint_weights.find_start_model(path), prompt_template)
        return checkpoint_weights.restore_policy(path, start_model)
    return _load_model(Policy, locate_model(source, POLICY_STAGES), prompt_template)


def load_metadata(source: Source, prompt_template: str = "") -> Model:
    """Returns a policy's config and tokenizer, for validation before any computation."""
    return _load_metadata(Policy, _locate_metadata(source), prompt_template)


def load_prm(source: Source | Model) -> Model:
    """Loads a PRM that zen_cot trained, or a published one, which may be `FORMAT:SOURCE`."""
    if isinstance(source, Model) or not (format_name := _find_prm_format(source)):
        return _load_trained(ProcessRewardModel, source, "prm", "step_label")
    prm_format, location = prm_formats.PRM_FORMATS[format_name], prm_formats.split_source(source)[1]
    directory = locate_model(location, ("prm",))
    settings = storage.read_json(directory / "config.json")
    metadata = _load_metadata(ProcessRewardModel, directory, "{problem}")
    with _wrap_input_errors(directory):
        checkpoint = prm_formats.Checkpoint(directory, settings, metadata.tokenizer)
        prompt_template, step_template = prm_format.read_input(checkpoint)
        tensors = dict(_open_published_tensors(location, directory))
        metadata = _replace_prompt(metadata, prompt_template)
        return published_prms.build_model(metadata, step_template, prm_format.layers, tensors)


def load_extractor(source: Source | Model) -> Model:
    return _load_trained(StepExtractor, source, "extractor", "boundary")


def read_config(source: Source) -> decoder_config.DecoderConfig:
    """Reads config.json, without downloading a hub model's weights."""
    return _parse_config(_locate_metadata(source, with_weights=False))


def read_task_name(source: Source) -> str:
    """Returns a policy's `Model.task_name`, without loading its tokenizer or weights."""
    directory = _locate_metadata(source, with_weights=False)
    return provenance.read_task_name(directory, storage.read_json(directory / "config.json"))


def read_prm_config(source: Source) -> decoder_config.DecoderConfig:
    """Like `read_config`. Raises InputError for a foreign model in no known PRM format."""
    _find_prm_format(source)
    location = prm_formats.split_source(source)[1]
    return _parse_config(locate_model(location, ("prm",), with_weights=False))


def read_chat_template(source: Source) -> ChatTemplate | None:
    """Returns the chat template in the model's files, whether or not it is the default prompt."""
    directory = _locate_metadata(source)
    settings = storage.read_json(directory / "config.json")
    with _wrap_input_errors(directory):
        return tokenizer_files.read_chat_template(directory, settings)


def chat_template(source: Source) -> str:
    """Returns the chat template's rendering of "{problem}", or "" if the model has none."""
    template = read_chat_template(source)
    return template.render_prompt("{problem}") if template else ""


def locate_model(source: Source, stages: tuple[str, ...], with_weights: bool = True) -> Path:
    name = os.fspath(source)
    embedded = name.startswith("embedded:")
    path = EMBEDDED / name.removeprefix("embedded:") if embedded else storage.resolve_path(name)
    if path.exists() or storage.is_remote(path):
        peft_adapters.check_has_base_model(path)
        return workdirs.find_model_directory(path, stages)
    directory = hub.fetch_config(name)
    peft_adapters.check_has_base_model(directory)
    _parse_config(directory)  # Rejects an unsupported model before its weights are downloaded.
    return hub.fetch_model(name) if with_weights else directory


def _find_prm_format(source: Source) -> str:
    """Returns a key of `PRM_FORMATS`, or "" for a model that zen_cot saved."""
    format_name, location = prm_formats.split_source(source)
    directory = locate_model(location, ("prm",), with_weights=False)
    settings = storage.read_json(directory / "config.json")
    if "prompt_template" in settings or (directory / HEAD_FILE).exists():
        return ""
    if not (format_name := format_name or prm_formats.detect_format(os.fspath(location), settings)):
        raise InputError(
            f"{source} is not a trained prm; if it is a published one, name it as FORMAT:SOURCE, "
            f"where FORMAT is one of {', '.join(prm_formats.PRM_FORMATS)}"
        )
    return format_name


def _open_published_tensors(source: Source, directory: Path) -> hf_weights.LazyTensors:
    """Some PRMs are published only in PyTorch's own file format."""
    settings = storage.read_json(directory / "config.json")
    if not (hub.get_streamed_files(directory) or weight_files.list_file_names(directory, settings)):
        if not storage.resolve_path(source).exists():
            hub.fetch_torch_files(os.fspath(source))
        if files := sorted(directory.glob(torch_files.FILE_PATTERN)):
            return itertools.chain.from_iterable(map(torch_files.open_tensors, files))
    return _open_tensors(directory)


def _open_tensors(directory: Path) -> hf_weights.LazyTensors:
    tensors = weight_files.open_tensors(_find_weight_files(directory))
    return peft_adapters.merge_adapter(directory, tensors)


def _locate_metadata(source: Source, with_weights: bool = True) -> Path:
    """A checkpoint has no config or tokenizer but those of the model that it started from."""
    if checkpoint_weights.is_checkpoint(path := storage.resolve_path(source)):
        return _locate_metadata(checkpoint_weights.find_start_model(path), with_weights)
    return locate_model(source, POLICY_STAGES, with_weights)


def _replace_prompt(model: Model, prompt_template: str) -> Model:
    if prompt_template not in ("", "chat"):
        return dataclasses.replace(model, tokenizer=model.tokenizer.with_prompt(prompt_template))
    if prompt_template and model.is_foreign and not model.tokenizer.chat_template:
        raise InputError(
            'the Model was loaded without a chat template; pass prompt_template="chat" when loading'
        )
    return model


def _load_trained(
    network_type: type[Network], source: Source | Model, stage: str, head: str
) -> Model:
    if isinstance(source, Model):
        if head not in source.params:
            raise InputError(f"the model that was given is not a trained {stage}")
        return source
    directory = locate_model(source, (stage,))
    model = _load_model(network_type, directory, "") if (directory / HEAD_FILE).exists() else None
    if model is None or head not in model.params:
        raise InputError(f"{source} is not a trained {stage}: it has no such head in {HEAD_FILE}")
    return model


@contextlib.contextmanager
def _wrap_input_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise InputError(f"{directory}: {error}") from error


def _parse_config(directory: Path) -> decoder_config.DecoderConfig:
    settings = storage.read_json(directory / "config.json")
    with _wrap_input_errors(directory):
        return decoder_config.from_hugging_face(settings)


def _find_weight_files(directory: Path) -> Sequence[Path | weight_files.RangeFile]:
    if streamed_files := hub.get_streamed_files(directory):
        return streamed_files
    names = weight_files.list_file_names(directory, storage.read_json(directory / "config.json"))
    for name in names or [weight_files.SINGLE_FILE]:
        if not (directory / name).exists():
            raise InputError(
                f"{name} is missing" + "; pickled weights are never read" * (not names)
            )
    return [directory / name for name in names]


def _load_metadata(network_type: type[Network], directory: Path, prompt_template: str) -> Model:
    config, settings = _parse_config(directory), storage.read_json(directory / "config.json")
    with _wrap_input_errors(directory):
        if network_type is Policy:
            _find_weight_files(directory)
        tokenizer = prompts.load_tokenizer(directory, settings, prompt_template)
        if (chain_format := settings.get("chain_format", "scratchpad")) not in CHAIN_FORMATS:
            raise InputError(f"config.json has the unknown chain_format {chain_format!r}")
        if tokenizer.size > config.vocab_size:
            raise InputError(f"tokenizer.json has more tokens than the model's {config.vocab_size}")
        step_encoder = None
        if "step_template" in settings:
            step_encoder = StepEncoder(tokenizer, StepTemplate(**settings["step_template"]))
    return Model(
        network_type(config),
        {},
        tokenizer,
        is_foreign="prompt_template" not in settings,
        training_keys=provenance.read_training_keys(directory),
        scores_answer=network_type is not ProcessRewardModel
        or provenance.read_scores_answer(directory, settings),
        task_name="synthetic"
        if directory.parent == EMBEDDED
        else provenance.read_task_name(directory, settings),
        chain_format=chain_format,
        step_encoder=step_encoder,
        directory=directory,
    )


def _load_model(network_type: type[Network], directory: Path, prompt_template: str) -> Model:
    model = _load_metadata(network_type, directory, prompt_template)
    head: networks.Params = {}
    with _wrap_input_errors(directory):
        tensors = _open_tensors(directory)
        if not model.is_foreign:  # A saved PRM may repeat its head there, for `transformers`.
            tensors = (x for x in tensors if not x[0].startswith(f"{CLASSIFIER_NAME}."))
        decoder = hf_weights.decoder_from_tensors(model.config, tensors)
        head_files = [] if network_type is Policy else [directory / HEAD_FILE]
        for key, array in weight_files.read_tensors(head_files):
            module, name = key.split(".")
            head.setdefault(module, {})[name] = array
        if "step_label" in head:
            head_type = networks.find_prm_type(head, is_binary=bool(model.step_encoder))
            model = dataclasses.replace(model, network=head_type(model.config))
    model = model.with_config(tied_embeddings="unembedding" not in decoder)
    return model.with_params({"decoder": decoder, **networks.shard_params(model.config, head)})
