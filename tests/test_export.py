"""Interrupted exports, and rounding to bfloat16."""

import errno
import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fake_gcs import fake_gcs
from helpers import flatten_arrays, make_tiny_model

import zen_cot
from zen_cot import InputError
from zen_cot.models import networks
from zen_cot.runtime import storage

POLICY, PRM = make_tiny_model(), make_tiny_model(networks.ProcessRewardModel)


def read_files(directory):
    return {x.relative_to(directory): x.read_bytes() for x in directory.rglob("*") if x.is_file()}


def interrupt_export(directory, write_count):
    """Fails the export after `write_count` files, and leaves a temporary file as SIGKILL does."""
    counter, write_file = itertools.count(), storage.write_file

    def write_until_full(file, content):
        if next(counter) < write_count:
            return write_file(file, content)
        file.parent.mkdir(exist_ok=True)
        file.with_name(f".{file.name}.partial").write_text("truncated")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(storage, "write_file", write_until_full)
        zen_cot.export(POLICY, directory, PRM)


@pytest.mark.parametrize("prm", [PRM, None], ids=["same command", "without the PRM"])
def test_export_can_be_repeated_after_an_interruption_at_any_file(tmp_path, prm):
    expected = read_files(zen_cot.export(POLICY, tmp_path / "expected", prm))
    assert not any(path.name.startswith(".") for path in expected)
    for write_count in range(12):
        interrupt_export(directory := tmp_path / str(write_count), write_count)
        assert read_files(zen_cot.export(POLICY, directory, prm)) == expected
    with pytest.raises(InputError, match="not empty"):
        zen_cot.export(POLICY, directory)


@pytest.mark.parametrize(
    ("name", "is_interrupted"),
    [("model.safetensors", False), (".lock", False), ("notes.txt", True), ("prm/notes.txt", True)],
)
def test_export_rejects_a_directory_with_other_files(tmp_path, name, is_interrupted):
    if is_interrupted:
        interrupt_export(tmp_path, 8)
    (tmp_path / name).write_text("user data")
    expected = read_files(tmp_path)
    with pytest.raises(InputError, match=f"not empty.*{name}"):
        zen_cot.export(POLICY, tmp_path)
    assert read_files(tmp_path) == expected


def test_export_to_a_bucket_can_be_repeated(base_model_directory):
    script = f"""
import zen_cot
from zen_cot.runtime import storage
from zen_cot.commands import exporting
directory = storage.resolve_path("gs://bucket/export")
for name in (exporting.INCOMPLETE_MARKER, "model-00001.safetensors", "prm/config.json"):
    storage.write_file(directory / name, "stale")
zen_cot.export({str(base_model_directory)!r}, directory)
print(*sorted(file.name for file in directory.iterdir()))
"""
    with fake_gcs() as variables:
        command = [sys.executable, "-c", script]
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert output.split() == sorted(file.name for file in base_model_directory.iterdir())


def test_bfloat16_export_preserves_a_small_update_on_average(tmp_path):
    def export_weights(params, name):
        directory = zen_cot.export(POLICY.with_params(params), tmp_path / name, dtype="bfloat16")
        return flatten_arrays(zen_cot.load_policy(directory).params)

    initial = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), POLICY.params)
    np.testing.assert_array_equal(export_weights(initial, "initial"), flatten_arrays(initial))
    for factor in (1.001, 0.999):
        trained = jax.tree.map(lambda x, factor=factor: x * factor, initial)
        np.testing.assert_array_equal(
            flatten_arrays(trained).astype(jnp.bfloat16), flatten_arrays(initial)
        )
        exported = export_weights(trained, str(factor))
        assert np.mean(exported / flatten_arrays(initial) - 1) == pytest.approx(
            factor - 1, rel=0.05
        )
        np.testing.assert_allclose(exported, flatten_arrays(trained), rtol=2**-7)
    np.testing.assert_array_equal(export_weights(trained, "repeated"), exported)
