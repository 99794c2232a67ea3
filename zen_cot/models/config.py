"""The decoder's shape, to and from a Hugging Face `config.json`."""

import dataclasses
from typing import Any, NamedTuple

from zen_cot.errors import InputError
from zen_cot.models import rope
from zen_cot.models.families import Family, Settings, get_family, resolve_text_settings

# Settings that change the logits, with the one value of each that the decoder implements.
_SUPPORTED_VALUES: Settings = {
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "is_causal": True,
    "per_layer_config": {},
}
# The config.json key of each `DecoderConfig` field. `Family.json_keys` has the others.
_JSON_KEYS = {
    "family": "model_type",
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
}
_REQUIRED_INTEGERS = "vocab_size width layers heads mlp_width experts experts_per_token".split()
_OPTIONAL_INTEGERS = ("kv_heads", "head_dim", "max_positions")
_OPTIONAL_NUMBERS = ("norm_eps", "query_scalar", "attention_softcap", "logit_softcap")
# The minimum of each integer that a `Family.is_sliding_layer` reads.
_MIN_WINDOW_SETTINGS = {"max_window_layers": 0, "sliding_window_pattern": 1}
_FULL, _SLIDING = "full_attention", "sliding_attention"  # The entries of `layer_types`.


class Compute(NamedTuple):
    """Execution settings. See `compute.*` in docs/configs.md."""

    dtype: str = "float32"
    attention: str = "plain"
    remat: str = "elementwise"
    logit_tokens: int = 256


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """Stored model fingerprints hash its fields' names and values: see `fingerprints`."""

    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    family: str = "qwen3"
    max_positions: int = 2048
    norm_eps: float = 1e-6
    tied_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: rope.RopeScaling | None = None
    experts: int = 0  # If positive, `mlp_width` is the width of each expert.
    experts_per_token: int = 0
    normalize_routing: bool = False
    balance_weight: float = 0.001
    # In the layers with these indices, a token attends to the last `sliding_window` positions.
    sliding_layers: tuple[int, ...] = ()
    sliding_window: int | None = None
    local_rope_theta: float | None = None  # If set, `sliding_layers` use it, without scaling.
    query_scalar: float | None = None  # Replaces `head_dim` in attention's 1 / sqrt(head_dim).
    # A soft cap replaces each logit x by cap * tanh(x / cap).
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    # The remaining fields are not saved in config.json.
    lora_rank: int = 0
    lora_scale: float = 0.0
    compute: Compute = Compute()  # noqa: RUF009

    def __post_init__(self) -> None:
        get_family(self.family)  # Rejects an unknown family.
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise InputError(
                f"num_key_value_heads={self.kv_heads} must divide "
                f"num_attention_heads={self.heads}, and head_dim={self.head_dim} must be even"
            )
        if self.attention_softcap and self.compute.attention == "fused":
            raise InputError(
                "compute.attention=fused does not support this model's "
                f"attn_logit_softcapping={self.attention_softcap}; use plain"
            )
        # A copy with fewer layers then equals the config that is loaded from its files.
        sliding_layers = tuple(index for index in self.sliding_layers if index < self.layers)
        object.__setattr__(self, "sliding_layers", sliding_layers)

    @property
    def traits(self) -> Family:
        return get_family(self.family)

    def check_length(self, token_count: int) -> None:
        if token_count > self.max_positions:
            raise InputError(
                f"a problem and its chain take up to {token_count} tokens; "
                f"the model has {self.max_positions} positions"
            )


def from_hugging_face(settings: dict[str, Any]) -> DecoderConfig:
    settings = resolve_text_settings(settings)
    settings.setdefault("num_experts", settings.get("num_local_experts"))
    family = get_family(settings["model_type"])
    for key, supported_value in {**_SUPPORTED_VALUES, **family.supported_values}.items():
        if settings.get(key) not in (None, supported_value):
            raise InputError(f"{key}={settings[key]!r} is not supported")

    keys = {**_JSON_KEYS, **family.json_keys}
    fields = {name: settings[key] for name, key in keys.items() if settings.get(key) is not None}
    for name, key in keys.items():
        if name in _REQUIRED_INTEGERS or (name in _OPTIONAL_INTEGERS and name in fields):
            _check_integer(key, fields.get(name))
        elif name in _OPTIONAL_NUMBERS and name in fields:
            _check_positive_number(key, fields[name])
    fields.setdefault("kv_heads", fields["heads"])
    fields.setdefault("head_dim", fields["width"] // fields["heads"])
    fields |= _parse_rope_fields(family, settings) | _parse_window_fields(family, settings)
    if isinstance(yarn := fields["rope_scaling"], rope.YarnRope):
        # Qwen's instructions for YaRN leave `max_position_embeddings` at the original length.
        scaled_length = int(yarn.factor * yarn.original_max_position_embeddings)
        fields["max_positions"] = max(fields.get("max_positions", 0), scaled_length)
    return DecoderConfig(**fields)


def to_hugging_face(config: DecoderConfig) -> dict[str, Any]:
    family = config.traits
    settings = {
        "architectures": [family.architecture],
        **{key: getattr(config, name) for name, key in {**_JSON_KEYS, **family.json_keys}.items()},
        "rope_theta": config.rope_theta,
        "rope_scaling": rope.format_scaling(config.rope_scaling),
    }
    if family.has_local_rope:
        settings["rope_local_base_freq"] = config.local_rope_theta
    if family.is_sliding_layer:
        settings["sliding_window"] = config.sliding_window
    if family.window_flag:
        settings[family.window_flag] = bool(config.sliding_window)
    # Only where needed, since `transformers` loads `mistral` with `layer_types` as another class.
    implied_fields = _parse_window_fields(family, resolve_text_settings(settings))
    if config.sliding_layers != implied_fields["sliding_layers"]:
        settings["layer_types"] = [
            _SLIDING if index in config.sliding_layers else _FULL for index in range(config.layers)
        ]
    return settings


def _check_integer(key: str, value: Any, minimum: int = 1) -> None:
    if not (isinstance(value, int) and value >= minimum):
        raise InputError(f"{key}={value!r} must be an integer of at least {minimum}")


def _check_positive_number(key: str, value: Any) -> None:
    if not (isinstance(value, int | float) and value > 0):
        raise InputError(f"{key}={value!r} must be a positive number")


def _get_json_object(settings: Settings, key: str) -> dict[str, Any]:
    if not isinstance(value := settings.get(key) or {}, dict):
        raise InputError(f"{key}={value!r} must be a JSON object")
    return value


def _parse_rope_fields(family: Family, settings: Settings) -> dict[str, Any]:
    legacy_parameters = _get_json_object(settings, "rope_scaling")
    parameters, fields = _get_json_object(settings, "rope_parameters"), {}
    if family.has_local_rope:  # `rope_parameters` then has an entry for each layer type.
        local_parameters = _get_json_object(parameters, _SLIDING)
        if set(parameters) - {_FULL, _SLIDING} or rope.parse_scaling(local_parameters, settings):
            raise InputError(f"rope_parameters={parameters} may scale only {_FULL} layers")
        local_theta = local_parameters.get("rope_theta", settings["rope_local_base_freq"])
        _check_positive_number("rope_local_base_freq", local_theta)
        fields["local_rope_theta"] = local_theta
        parameters = _get_json_object(parameters, _FULL) | legacy_parameters
    else:
        parameters = legacy_parameters or parameters
    theta = parameters.get("rope_theta", settings.get("rope_theta", DecoderConfig.rope_theta))
    _check_positive_number("rope_theta", theta)
    return fields | {"rope_theta": theta, "rope_scaling": rope.parse_scaling(parameters, settings)}


def _parse_window_fields(family: Family, settings: Settings) -> dict[str, Any]:
    indices, window = range(settings["num_hidden_layers"]), settings.get("sliding_window")
    is_disabled = family.window_flag and not settings.get(family.window_flag)
    if window is None or is_disabled or not family.is_sliding_layer:
        window, is_sliding = None, [False for _ in indices]
    else:
        _check_integer("sliding_window", window)
        for key in family.defaults.keys() & _MIN_WINDOW_SETTINGS:
            _check_integer(key, settings[key], _MIN_WINDOW_SETTINGS[key])
        is_sliding = [family.is_sliding_layer(settings, index) for index in indices]
    if family.reads_layer_types and (layer_types := settings.get("layer_types")):
        allowed_types = [_FULL, _SLIDING] if window else [_FULL]
        if len(layer_types) < len(indices) or any(x not in allowed_types for x in layer_types):
            raise InputError(
                f"layer_types must have {' or '.join(allowed_types)} for each of the "
                f"{len(indices)} layers, since this model's sliding_window is {window}"
            )
        is_sliding = [layer_type == _SLIDING for layer_type in layer_types]
    sliding_layers = tuple(index for index in indices if is_sliding[index])
    return {"sliding_window": window, "sliding_layers": sliding_layers}
