"""The verb `plan`: whether an experiment fits a TPU slice, with no accelerator at hand."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from zen_cot import sharding
from zen_cot.cloud import slices
from zen_cot.config import STAGES, with_overrides
from zen_cot.errors import InputError
from zen_cot.inference.sampler import Sampling
from zen_cot.models import compute, networks, pretrained, weights
from zen_cot.models.config import Compute, DecoderConfig
from zen_cot.models.model_presets import MODEL_PRESETS
from zen_cot.pipeline import config_checks
from zen_cot.planning import epochs, host_budget, lowering, topology
from zen_cot.runtime import storage
from zen_cot.runtime.devices import Device
from zen_cot.stages import budget, microbatches, settings
from zen_cot.stages.base import Stage, StageInputs
from zen_cot.stages.table import STAGE_TYPES, list_stages
from zen_cot.tasks.task import Task
from zen_cot.text.tokens import Tokenizer
from zen_cot.training.update import Learner

USABLE_FRACTION = 0.9  # Of a chip's or a host's memory: the runtime and fragmentation take some.
_GIB = 1 << 30


class Program(NamedTuple):
    trace: Callable[[], Any]
    memory: budget.Bytes  # Estimated, for one chip.


def plan(
    config: ConfigDict,
    tpu: str,
    workdir: storage.Source = "",
    disk_gib: int = slices.BOOT_DISK_GIB,
) -> dict[str, Any]:
    """Builds the mesh and lowers the programs for the slice, and estimates what the run needs.

    `gib_per_chip` is the peak over `stages`. If it does not fit, `advice` lists what would help.
    A local `workdir` counts against `disk_gib`, the size of a host's disk.
    """
    config_checks.check_experiment_config(config)
    hardware = slices.parse_slice(tpu)
    with _use_abstract_mesh(config, hardware):
        mesh = dict(jax.sharding.get_abstract_mesh().shape)
        original_config, config = config, resolve_config(config, hardware)
        (policy, trunk), stages = _read_decoder_configs(config), build_stages(config)
        memory, flops = _estimate_memory(config, stages), _estimate_flops(config, stages)
        host_bytes = host_budget.estimate_host_bytes(stages.values(), hardware.chips_per_host)
        for program in (programs := build_programs(config, stages)).values():
            program.trace().lower(lowering_platforms=("tpu",))
    workdir_bytes = host_budget.estimate_workdir_bytes(stages.values())
    # Several hosts need a bucket or a shared file system.
    is_on_boot_disk = workdir and not storage.is_remote(workdir) and hardware.host_count == 1
    local_bytes = workdir_bytes if is_on_boot_disk else 0
    parameter_count = budget.count_parameters(policy)
    disk_bytes = host_budget.estimate_disk_bytes(local_bytes, parameter_count)
    epoch_counts, warnings = epochs.count_epochs(config, stages)
    result: dict[str, Any] = {
        "model": config.model,
        "parameters": parameter_count,
        "prm_parameters": budget.count_parameters(trunk) if _has_prm(config) else 0,
        "tpu": tpu,
        "topology": hardware.topology_name,
        "chips": hardware.chip_count,
        "hosts": hardware.host_count,
        "mesh": mesh,
        "lowered": True,
        "programs": list(programs),
        "gib_per_chip": _get_peak_gib(memory),
        "gib_available": _get_usable_chip_gib(hardware),
        "host_gib": round(host_bytes / _GIB, 1),
        "host_gib_available": round(USABLE_FRACTION * hardware.host_memory_bytes / _GIB, 1),
        "disk_gib": round(disk_bytes / _GIB, 1),
        "disk_gib_available": disk_gib,
        "workdir_gib": round(workdir_bytes / _GIB, 1),
        "stages": {
            stage: {
                **{part: round(parts[part] / _GIB, 3) for part in budget.PARTS},
                "gib_per_chip": _get_peak_gib({stage: parts}),
                "flops_a_step": flops.get(stage),
                "epochs": epoch_counts.get(stage),
            }
            for stage, parts in memory.items()
        },
        "warnings": warnings,
    }
    advice = []
    if result["gib_per_chip"] > result["gib_available"]:
        advice += _suggest_changes(original_config, hardware)
    if result["host_gib"] > result["host_gib_available"]:
        advice.append("for host memory: a larger slice, a larger mesh.fsdp, or LoRA")
    if result["disk_gib"] > disk_gib:
        advice.append(f"for the disk: a gs:// workdir, or {math.ceil(result['disk_gib'])} GiB")
    return result | {"fits": not advice, "advice": advice}


def resolve_config(config: ConfigDict, hardware: slices.Slice) -> ConfigDict:
    """Returns `config` with the automatic settings that a run on the slice would choose."""
    device = Device("tpu", hardware.generation.hbm_gib * _GIB, has_fast_bfloat16=True)
    policy, _ = _read_decoder_configs(config)
    chosen = compute.resolve_compute(config.compute.to_dict(), policy, device)
    config = with_overrides(config, {f"compute.{k}": v for k, v in chosen._asdict().items()})
    return microbatches.resolve_shapes(config, device, _read_decoder_configs(config))


def build_programs(config: ConfigDict, stages: Mapping[str, Stage]) -> dict[str, Program]:
    """Returns the programs that the stages run, on the current mesh."""
    programs: dict[str, Program] = {}
    for stage in stages.values():
        for name, learner in stage.learners.items():
            memory = _estimate_learner_bytes(learner) + _estimate_update_bytes(learner)
            trace = functools.partial(lowering.trace_train_step, learner)
            programs.setdefault(
                stage.name if name == stage.learner_name else name, Program(trace, memory)
            )
    if (vcot := stages.get("vcot")) and vcot.sampling:
        network, count = vcot.model.network, config.vcot.problems
        programs["sampler"] = Program(
            functools.partial(lowering.trace_sampler, network, vcot.sampling, count),
            budget.estimate_resident_bytes(network.config)
            + budget.estimate_sampling_bytes(vcot.inputs.policy.config, count, vcot.sampling),
        )
    if vcot and (prm := vcot.inputs.prm) and "prm" not in programs:  # No train step includes it.
        layout = settings.get_layout(config, "prm")
        programs["prm_scores"] = Program(
            functools.partial(lowering.trace_step_scores, prm.network, layout),
            budget.estimate_resident_bytes(prm.config),
        )
    return programs


def build_stages(config: ConfigDict) -> dict[str, Stage]:
    """Constructs the stages that `run` would, on abstract weights. They cannot be trained."""
    policy, trunk = _read_decoder_configs(config)
    stages: dict[str, Stage] = {}

    def construct_stages() -> None:
        inputs = StageInputs(Task(), _make_abstract_model(policy))
        for name in list_stages(config):
            prm = _make_abstract_model(trunk) if name != "scratchpad" and _has_prm(config) else None
            if prm and config.prm.model:  # Its head is small, so the largest kind stands in.
                prm = networks.add_new_head(prm, networks.BinaryMlpProcessRewardModel, 0)
            elif prm and name == "vcot":
                prm = networks.add_new_head(prm, networks.PRM_HEADS[config.prm.head], 0)
            stages[name] = STAGE_TYPES[name](config, dataclasses.replace(inputs, prm=prm))

    jax.eval_shape(construct_stages)
    return stages


def _has_prm(config: ConfigDict) -> bool:
    return bool(config.prm.model) or "prm" in list_stages(config)


def _make_abstract_model(config: DecoderConfig) -> networks.Model:
    """Must be traced. A stage's constructor does not use the tokenizer."""
    shapes = weights.describe_weights(config)
    decoder = {name: jnp.zeros(weight.shape) for name, weight in shapes.items()}
    return networks.Model(networks.Policy(config), {"decoder": decoder}, cast(Tokenizer, None))


def _read_decoder_configs(config: ConfigDict) -> tuple[DecoderConfig, DecoderConfig]:
    """Returns the policy's and the PRM's."""

    def read_config(model: str, read_file: Any = pretrained.read_config) -> DecoderConfig:
        decoder_config = MODEL_PRESETS.get(model) or read_file(model)
        weights.check_mesh(decoder_config)
        return dataclasses.replace(decoder_config, compute=Compute(**config.compute))

    policy, prm = read_config(config.model), config.prm
    if prm.model:  # A published PRM is loaded without its output matrix.
        prm_config = read_config(prm.model, pretrained.read_prm_config)
        return policy, dataclasses.replace(prm_config, tied_embeddings=True)
    if prm.trunk:
        return policy, read_config(prm.trunk)
    return policy, networks.truncate_config(policy, networks.PRM_BACKBONES[prm.backbone].size_ratio)


def _use_abstract_mesh(config: ConfigDict, hardware: slices.Slice) -> Any:
    """Raises what `sharding.make_mesh` would raise on the slice."""
    shape = sharding.resolve_mesh_shape(hardware.chip_count, **config.mesh)
    devices = sharding.arrange_devices(topology.list_devices(hardware), shape)
    return jax.sharding.use_abstract_mesh(sharding.make_abstract_mesh(devices.shape))


def _get_usable_chip_gib(hardware: slices.Slice) -> float:
    return USABLE_FRACTION * hardware.generation.hbm_gib


def _estimate_learner_bytes(learner: Learner) -> budget.Bytes:
    return budget.estimate_resident_bytes(learner.objective.network.config, learner.optimizer.name)


def _estimate_update_bytes(learner: Learner) -> budget.Bytes:
    network = learner.objective.network
    has_logits = not isinstance(network, networks.ValueNetwork)
    return budget.estimate_update_bytes(
        network.config, learner.layout, learner.shares_prompts, has_logits
    )


def _estimate_memory(config: ConfigDict, stages: Mapping[str, Stage]) -> dict[str, budget.Bytes]:
    """Returns each stage's peak: all that is resident, and its update or its sampling."""
    (policy, prm), memory = _read_decoder_configs(config), {}
    for name, stage in stages.items():
        transient = [_estimate_update_bytes(stage.learners[stage.learner_name])]
        if stage.sampling:
            transient += [
                budget.estimate_sampling_bytes(policy, config.vcot.problems, stage.sampling)
            ]
        resident = [budget.estimate_resident_bytes(model.config) for model in stage.frozen_models]
        resident += map(_estimate_learner_bytes, stage.learners.values())
        memory[name] = sum(resident, max(transient, key=budget.Bytes.total))
    evaluation = config.evaluation
    sampling = Sampling(evaluation.max_new_tokens, 1.0, evaluation.samples, config.prompt_width)
    prompt_count = max(1, evaluation.batch_size // evaluation.samples)
    memory["evaluation"] = sum(
        map(budget.estimate_resident_bytes, [policy, prm] if _has_prm(config) else [policy]),
        budget.estimate_sampling_bytes(policy, prompt_count, sampling),
    )
    return memory


def _estimate_flops(config: ConfigDict, stages: Mapping[str, Stage]) -> dict[str, float]:
    """Returns each stage's FLOPs per step, if every prompt and chain has the maximum length."""
    prm, vcot, width, limit = config.prm, config.vcot, config.prompt_width, config.max_new_tokens
    document_tokens, group_tokens = width + limit, width + vcot.group_size * limit
    context = width + limit / 2
    policy_pass, prm_pass = (
        budget.estimate_forward_flops(x, context) for x in _read_decoder_configs(config)
    )
    value_flops = 4 * prm_pass * width if vcot.baseline == "value" else 0
    forward_passes = policy_pass * (2 if vcot.kl_weight else 1) + prm_pass * _has_prm(config)
    # From the FLOPs of training on one token.
    formulas: dict[str, Callable[[float], float]] = {
        "scratchpad": lambda training: config.scratchpad.problems * document_tokens * training,
        "prm": lambda training: (
            prm.corpus_problems * document_tokens * training
            + prm.policy_problems * group_tokens * (policy_pass + training)
        ),
        "vcot": lambda training: (
            vcot.problems
            * (group_tokens * (forward_passes + vcot.updates * training) + value_flops)
        ),
    }
    return {
        name: formulas[name](budget.estimate_training_flops(stage.model.config, context))
        for name, stage in stages.items()
    }


def _get_peak_gib(memory: dict[str, budget.Bytes]) -> float:
    return round(max(parts.total() for parts in memory.values()) / _GIB, 3)


def _suggest_changes(config: ConfigDict, hardware: slices.Slice) -> list[str]:
    """Returns overrides that fit this slice, least invasive first, and a slice that fits."""

    def compute_excess_gib(fields: dict[str, Any], tpu: str = hardware.name) -> float:
        try:
            with _use_abstract_mesh(
                changed := with_overrides(config, fields), slices.parse_slice(tpu)
            ):
                changed = resolve_config(changed, slices.parse_slice(tpu))
                memory = _estimate_memory(changed, build_stages(changed))
                sizes = [parts.total() / _GIB for parts in memory.values()]
        except InputError:
            return math.inf
        return sum(max(0.0, size - _get_usable_chip_gib(hardware)) for size in sizes)

    def list_halvings(field: str) -> list[dict[str, Any]]:
        return [{field: max(1, config[field] >> n)} for n in range(1, 4)]

    chosen: dict[str, Any] = {}
    changes: list[dict[str, Any]] = [
        {"mesh.data": 1, "mesh.fsdp": -1},
        {"compute.remat": "layers"},
        {"compute.attention": "splash"},
        *({f"{stage}.rows": 1} for stage in STAGES),
        *list_halvings("evaluation.batch_size"),
        {"compute.dtype": "bfloat16"},
        {"vcot.baseline": "leave_one_out"},
        *({f"{stage}.lora_rank": 16} for stage in STAGES),
        *list_halvings("vcot.problems"),
    ]
    for change in changes:
        if compute_excess_gib(chosen | change) < compute_excess_gib(chosen):
            chosen |= change
    flags = " ".join(f"--config.{field}={value}" for field, value in chosen.items())
    generation, size = hardware.name.split("-")
    larger = (f"{generation}-{int(size) << n}" for n in range(1, 9))
    fitting = [f"--tpu={tpu}" for tpu in larger if not compute_excess_gib({}, tpu)]
    suggestions = fitting[:1] if compute_excess_gib(chosen) else [flags, *fitting[:1]]
    return suggestions or ["a smaller model, or chips with more memory"]
