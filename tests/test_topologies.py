"""Meshes on stand-ins for TPU slices and GPU nodes, and what `plan` checks beside chip memory."""

import dataclasses
import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import make_tiny_config, write_rows

import zen_cot
from zen_cot import InputError, sharding
from zen_cot.cloud import slices
from zen_cot.config import STAGES
from zen_cot.launch.plan import format_plan
from zen_cot.models.model_presets import MODEL_PRESETS
from zen_cot.planning import epochs, host_budget, planner, topology

EXPERIMENTS = {x.stem: x for x in sorted(Path(__file__).parents[1].glob("experiments/[a-z]*.py"))}
LARGE_CONFIGS = [name for name in EXPERIMENTS if name.startswith("zen_")]
SLICE_NAMES = [
    *(f"{x}-{size}" for x in ("v4", "v5p") for size in (8, 16, 32, 64, 128, 256, 384, 512, 1024)),
    *(f"{x}-{size}" for x in ("v5e", "v6e") for size in (1, 4, 8, 16, 32, 64, 128, 256)),
]


def list_tpu_devices(name, slice_count=1):
    hardware = slices.parse_slice(name)
    return [
        dataclasses.replace(
            device,
            id=device.id + 100_000 * index,
            process_index=device.process_index + hardware.host_count * index,
            slice_index=index,
        )
        for index in range(slice_count)
        for device in topology.list_devices(hardware)
    ]


def list_gpu_devices(node_count):
    """As under Slurm: eight GPUs on a node, and one process for each."""
    return [
        topology.StandInDevice(index, index, "gpu", "NVIDIA H100", slice_index=index // 8)
        for index in range(8 * node_count)
    ]


def arrange_devices(devices, **sizes):
    return sharding.arrange_devices(devices, sharding.resolve_mesh_shape(len(devices), **sizes))


def get_attribute(mesh, name):
    return np.vectorize(lambda device: getattr(device, name))(mesh)


@pytest.fixture
def skip_lowering(monkeypatch):
    monkeypatch.setattr(planner, "build_programs", lambda *_: {})


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "v4-8": (2, 2, 1),
        "v4-1536": (8, 8, 12),
        "v5p-64": (2, 4, 4),
        "v5p-128": (4, 4, 4),
        "v5p-384": (4, 4, 12),
        "v5p-512": (4, 8, 8),
        "v5p-1152": (4, 12, 12),
        "v5p-2048": (8, 8, 16),
        "v5e-8": (2, 4),
        "v6e-128": (8, 16),
    }.items(),
)
def test_topologies_match_published_tables(name, expected):
    hardware = slices.parse_slice(name)
    assert hardware.topology == expected
    devices = topology.list_devices(hardware)
    assert len({device.coords for device in devices}) == math.prod(expected)
    assert len({device.process_index for device in devices}) == hardware.host_count


def test_every_config_arranges_its_mesh_on_every_slice_and_gpu_cluster():
    configs = map(zen_cot.load_config, EXPERIMENTS)
    meshes = {tuple(config.mesh.items()) for config in configs if "mesh" in config}
    clusters = [*map(list_tpu_devices, SLICE_NAMES), *map(list_gpu_devices, (1, 2, 3, 8))]
    clusters += [list_tpu_devices("v5p-32", 2), list_tpu_devices("v6e-16", 4)]
    assert len(meshes) >= 5
    for sizes in map(dict, meshes):
        for devices in clusters:
            if len(devices) % math.prod(sizes.values()):
                with pytest.raises(InputError, match="does not divide"):
                    arrange_devices(devices, **sizes)
                continue
            mesh = arrange_devices(devices, **sizes)
            assert set(mesh.flat) == set(devices)
            for axis, size in zip(sharding.AXES, mesh.shape, strict=True):
                assert sizes[axis] in (-1, size)
            # Each `expert` and `tensor` group stays on one slice or node.
            slice_indices = get_attribute(mesh, "slice_index")
            assert (slice_indices == slice_indices[:, :, :1, :1]).all()


def test_stand_ins_reproduce_the_limits_of_jax_make_mesh():
    with pytest.raises(NotImplementedError, match="split physical axes"):
        jax.make_mesh((1, 8, 8, 1), sharding.AXES, devices=list_tpu_devices("v5p-128"))
    with pytest.raises(ValueError, match="multi-slice"):
        jax.make_mesh((1, 16, 1, 1), sharding.AXES, devices=list_gpu_devices(2))


def test_tensor_axis_follows_a_physical_axis():
    mesh = arrange_devices(list_tpu_devices("v5p-384"), data=1, fsdp=-1, tensor=12)
    for group in mesh.reshape(-1, 12):
        assert [device.coords[2] for device in group] == list(range(12))
        assert len({device.coords[:2] for device in group}) == 1


def test_data_axis_spans_nodes_before_fsdp_does():
    nodes = get_attribute(arrange_devices(list_gpu_devices(4), data=2, fsdp=16), "slice_index")
    assert nodes.squeeze().tolist() == [[0] * 8 + [1] * 8, [2] * 8 + [3] * 8]
    with pytest.raises(InputError, match="equally many devices, not 8, 4"):
        arrange_devices(list_gpu_devices(2)[:12])


@pytest.mark.parametrize("name", LARGE_CONFIGS)
def test_large_config_fits_its_documented_slice_without_warnings(name, skip_lowering):
    tpu = re.search(r"v\d[ep]?-\d+", EXPERIMENTS[name].read_text())[0]
    plan = zen_cot.plan(zen_cot.load_config(name), tpu)
    assert (plan["fits"], plan["warnings"]) == (True, [])
    assert math.prod(plan["mesh"].values()) == plan["chips"]


@pytest.mark.parametrize(
    ("overrides", "tpu", "message"),
    [
        ({"mesh.fsdp": 4}, "v5p-32", "must use all 16 devices"),
        ({"mesh.tensor": 3}, "v6e-16", "does not divide 16"),
        ({}, "v5p-384", "shard count, 192, does not divide"),
    ],
)
def test_plan_rejects_a_mesh_that_cannot_be_built(overrides, tpu, message):
    with pytest.raises(InputError, match=message):
        zen_cot.plan(zen_cot.load_config("zen_7b", overrides), tpu)


def test_plan_counts_a_local_workdir_against_the_disk(skip_lowering):
    config = zen_cot.load_config("zen_v5e8")
    plan = zen_cot.plan(config, "v5e-8", workdir="runs/zen")
    # Weights and two moments of 1.72B parameters take 19.2 GiB, and two stages keep two copies.
    assert plan["disk_gib"] > plan["workdir_gib"] > 4 * 19.2
    assert not plan["fits"]
    assert "for the disk: a gs:// workdir" in format_plan(plan)
    assert zen_cot.plan(config, "v5e-8", "runs/zen", disk_gib=math.ceil(plan["disk_gib"]))["fits"]


def test_workdir_estimate_matches_a_finished_run(base_model_directory, finished_workdir):
    stages = planner.build_stages(make_tiny_config(base_model_directory))
    stored_bytes = sum(
        file.stat().st_size
        for pattern in ("*/checkpoints/**/d/*", "*/model/*.safetensors")
        for file in finished_workdir.glob(pattern)
    )
    # The estimate adds best/ and a third checkpoint, and ignores Orbax's compression.
    assert stored_bytes < host_budget.estimate_workdir_bytes(stages.values()) < 2 * stored_bytes


def test_plan_reports_a_state_that_fits_the_chips_but_not_the_host(skip_lowering, monkeypatch):
    shape = dataclasses.replace(MODEL_PRESETS["Qwen/Qwen2.5-7B"], layers=16)
    monkeypatch.setitem(MODEL_PRESETS, "Qwen/Qwen2.5-7B", shape)
    overrides = {"mesh.data": -1, "mesh.fsdp": 1, "prm.steps": 0, "vcot.baseline": "none"}
    overrides |= {"vcot.problems": 4, "evaluation.batch_size": 4}
    config = zen_cot.load_config("zen_7b", overrides)
    monkeypatch.setattr(planner, "_suggest_changes", lambda *_: [])
    plan = zen_cot.plan(config, "v5p-8")
    # Each of four chips has 4.8B weights and two moments, and the host holds two copies.
    assert plan["host_gib"] > 2 * 4 * 12 * 4.8e9 / 2**30 > plan["host_gib_available"]
    assert not plan["fits"]
    assert plan["advice"][0].startswith("for host memory")


def test_epochs_of_a_download_need_no_network():
    config = zen_cot.load_config("zen_7b", {"scratchpad.steps": 5000, "scratchpad.problems": 256})
    counts, (warning,) = epochs.count_epochs(config, STAGES)
    assert counts["scratchpad"] == pytest.approx(5000 * 256 / 7500, rel=0.1)
    assert "183 epochs" in warning and "scratchpad.steps to 136" in warning


def test_epochs_count_the_usable_rows_of_a_local_file(tmp_path):
    rows = [{"problem": f"What is {n}?", "answer": n, "split": "train"} for n in range(4)]
    rows[0] |= {"steps": ["It is 0."]}
    rows += [{"problem": split, "answer": 1, "split": split} for split in ("validation", "test")]
    config = make_tiny_config("unused", **{"data.source": write_rows(tmp_path / "a.jsonl", rows)})
    counts, warnings = epochs.count_epochs(config, STAGES)
    assert counts == {"scratchpad": 3 * 4 / 1, "prm": 3 * 2 / 1, "vcot": 3 * 2 / 4}
    assert len(warnings) == 2
    config.data.source = str(tmp_path / "absent.jsonl")
    counts, warnings = epochs.count_epochs(config, ["vcot"])
    assert not counts and "absent.jsonl does not exist" in warnings[0]
