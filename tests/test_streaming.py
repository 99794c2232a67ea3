"""Loading weights as byte ranges: on a mesh, from a stand-in hub, and across two processes."""

import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from fake_hub import serve_hub, use_hub
from helpers import TINY_DECODER_CONFIG, flatten_arrays, make_tiny_model
from safetensors.numpy import save_file

import zen_cot
from zen_cot import InputError, sharding
from zen_cot.models import saving
from zen_cot.models.config import to_hugging_face
from zen_cot.models.hugging_face import hf_weights, hub, shard_loading
from zen_cot.models.weights import describe_weights

HOST_SCRIPT = """
import json, re, sys
from pathlib import Path
import jax
from huggingface_hub import constants
import zen_cot
from zen_cot import sharding
from zen_cot.models import pretrained
from zen_cot.runtime import hosts

def read_memory(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate")
with jax.set_mesh(sharding.make_mesh(data=1, fsdp=2)):
    hosts.gather_from_hosts(list)
    pretrained.load_metadata("mock/large")
    result = {"initial_memory": read_memory("VmRSS")}
    decoder = zen_cot.load_policy("mock/large").params["decoder"]
    result["peak_memory"] = read_memory("VmHWM")
    result["values"] = [hosts.fetch_array(decoder[x], 1)[-1, 0].item() for x in ("up", "down")]
    try:
        zen_cot.load_policy(sys.argv[3])
    except zen_cot.InputError as error:
        result["error"] = str(error)
Path(constants.HF_HOME, "result.json").write_text(json.dumps(result))
"""


@pytest.mark.parametrize(
    ("mesh", "fields"),
    [
        ({"fsdp": 2, "tensor": 2}, {"family": "qwen2", "mlp_width": 22}),
        ({"fsdp": 2, "expert": 2}, {"family": "qwen3_moe", "experts": 6, "experts_per_token": 2}),
    ],
)
def test_sharded_load_equals_the_saved_weights(tmp_path, monkeypatch, mesh, fields):
    """In each case, the mesh does not divide the rows of some matrix."""
    monkeypatch.setattr(shard_loading, "_MAX_READ_SIZE", 100)
    saving.save_model(make_tiny_model(**fields), tmp_path)
    with jax.set_mesh(sharding.make_mesh(data=1, **mesh)):
        actual, expected = zen_cot.load_policy(tmp_path).params, make_tiny_model(**fields).params
    np.testing.assert_array_equal(flatten_arrays(actual), flatten_arrays(expected))
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


@pytest.fixture
def server(base_model_directory, tmp_path, monkeypatch):
    """A hub whose model does not fit on the disk."""
    with serve_hub(shutil.copytree(base_model_directory, tmp_path / "model")) as server:
        use_hub(monkeypatch, server, tmp_path / "cache")
        monkeypatch.setattr(hub, "_MAX_DISK_FRACTION", 0)
        yield server


def test_model_larger_than_the_disk_is_streamed_with_retries(server, tmp_path):
    server.failure_statuses.append(503)
    actual, expected = (zen_cot.load_policy(x).params for x in ("mock/model", server.directory))
    np.testing.assert_array_equal(flatten_arrays(actual), flatten_arrays(expected))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    headers, sizes = zip(*server.storage_requests, strict=True)
    assert sum(sizes) == (server.directory / "model.safetensors").stat().st_size
    assert not any("Authorization" in x for x in headers)
    assert server.redirect_count < len(sizes) / 2


def test_failed_or_truncated_stream_names_the_file(server):
    server.failure_statuses.append(403)
    with pytest.raises(InputError, match=r"model\.safetensors cannot be read: .*403"):
        zen_cot.load_policy("mock/model")
    file = server.directory / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
        zen_cot.load_policy("mock/truncated")


def write_large_checkpoint(directory, layer_count):
    """Writes a file per layer. Entry [row, column] of each matrix is row + column / 4096."""
    config = dataclasses.replace(
        TINY_DECODER_CONFIG, layers=layer_count, width=1024, heads=8, head_dim=128, mlp_width=2048
    )
    (directory / "model.safetensors").unlink()
    settings = json.loads((directory / "config.json").read_text()) | to_hugging_face(config)
    (directory / "config.json").write_text(json.dumps(settings))
    layer_config = dataclasses.replace(config, layers=1)
    zeros = {
        name: np.zeros(x.shape, np.float32) for name, x in describe_weights(layer_config).items()
    }
    shared, layer = {}, {}
    for name, x in hf_weights.decoder_to_tensors(layer_config, jax.device_put(zeros)):
        values = np.add.outer(np.arange(len(x)), np.arange(x[0].size) / 4096).reshape(x.shape)
        (layer if ".0." in name else shared)[name] = values.astype(np.float32)
    save_file(shared, directory / "model-shared.safetensors")
    for index in range(layer_count):
        tensors = {name.replace(".0.", f".{index}."): x for name, x in layer.items()}
        save_file(tensors, directory / f"model-{index}.safetensors")


def count_bytes(directory):
    return sum(file.lstat().st_size for file in directory.rglob("*") if file.is_file())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
def test_each_of_two_hosts_reads_and_holds_its_half(base_model_directory, tmp_path):
    """On a CPU, the devices' shards count as host memory too."""
    directory = shutil.copytree(base_model_directory, tmp_path / "model")
    write_large_checkpoint(directory, int(os.environ.get("STREAMING_TEST_LAYERS", "10")))
    invalid = make_tiny_model()
    invalid.params["decoder"]["up"] = invalid.params["decoder"]["up"].at[-1, -1, -1].set(np.nan)
    saving.save_model(invalid, tmp_path / "invalid")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        coordinator = f"127.0.0.1:{listener.getsockname()[1]}"
    homes, processes = [tmp_path / f"host{index}" for index in range(2)], []
    with serve_hub(directory) as server:
        try:
            for index, home in enumerate(homes):
                home.mkdir()
                env = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "TMPDIR"), str(home))
                env |= {"HF_ENDPOINT": server.url, "HF_HUB_USER_AGENT_ORIGIN": home.name}
                # Otherwise glibc retains about 0.1 GB of freed buffers, whatever the model's size.
                env["MALLOC_MMAP_THRESHOLD_"] = str(1 << 17)
                arguments = [HOST_SCRIPT, coordinator, str(index), tmp_path / "invalid"]
                env = os.environ | env | {"JAX_NUM_CPU_DEVICES": "1"}
                processes.append(subprocess.Popen([sys.executable, "-c", *arguments], env=env))
            assert [process.wait(300) for process in processes] == [0, 0]
        finally:
            for process in processes:
                process.kill()
    model_size = count_bytes(directory)
    shutil.rmtree(directory)
    for home in homes:
        result = json.loads((home / "result.json").read_text())
        read_size = sum(n for x, n in server.storage_requests if home.name in x["User-Agent"])
        print(f"{model_size=} {read_size=} disk={count_bytes(home)} {result}")
        assert result["values"] == [1023 / 4096, 2047 / 4096]
        assert 0.49 < read_size / model_size < 0.51
        assert count_bytes(home) < 0.01 * model_size
        assert result["peak_memory"] - result["initial_memory"] < model_size
        assert "up_proj.weight in model.safetensors contains NaN" in result["error"]
