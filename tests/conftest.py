import os
from pathlib import Path

# Before JAX starts: four simulated devices, and no accelerator discovery.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Tests and the commands that they start compile many of the same programs.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/xla")
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(1 << 30)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
# Compilation dominates the run time of tiny models. test_quickstart.py enables optimizations.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["no_proxy"] = "127.0.0.1," + os.environ.get("no_proxy", "")

import pytest
from helpers import make_tiny_config, make_tiny_model

import zen_cot
from zen_cot import InputError
from zen_cot.models import pretrained, saving


@pytest.fixture(scope="session", autouse=True)
def data_cache(tmp_path_factory):
    os.environ["TFDS_DATA_DIR"] = str(tmp_path_factory.mktemp("tfds"))


@pytest.fixture(scope="session")
def smollm2():
    """The directory of SmolLM2-135M. Outside CI, skips the test if the hub is unreachable."""
    try:
        return pretrained.locate_model("HuggingFaceTB/SmolLM2-135M", ())
    except InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def base_model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base") / "model"
    saving.save_model(make_tiny_model(), directory)
    return directory


@pytest.fixture(scope="session")
def finished_workdir(base_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    zen_cot.run(make_tiny_config(base_model_directory, checkpoint_seconds=0.0), directory)
    return directory


def pytest_collection_modifyitems(items):
    """Schedules the slowest files first, to balance the load across workers."""
    slowest = "quickstart hosts experiment scale sweep wheel gradients importance sampler".split()
    priority = {f"test_{name}": index for index, name in enumerate(slowest)}
    items.sort(key=lambda item: priority.get(item.path.stem, len(priority)))
