import os
from pathlib import Path

import pytest
from helpers import run_cli

import zen_cot
from zen_cot import InputError


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[1].glob("experiments/[a-z]*.py")),
    ids=lambda path: path.stem,
)
def test_each_experiment_loads_by_name_and_by_file(path):
    assert zen_cot.load_config(path.stem) == zen_cot.load_config(str(path))


def test_overrides_are_parsed_by_field_type():
    config = zen_cot.load_config("quickstart", {"vcot.gamma": "1", "seed": "7", "prm.data": "12"})
    assert (repr(config.vcot.gamma), config.seed, config.prm.data) == ("1.0", 7, "12")
    assert zen_cot.load_config("quickstart", {"model": Path("a/b")}).model == "a/b"
    overrides = {"scratchpad.chain_of_thought": "False", "sweep.seeds": "3,4"}
    config = zen_cot.load_config("quickstart", overrides)
    assert (config.scratchpad.chain_of_thought, config.sweep.seeds) == (False, (3, 4))


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("vcot.gama", "1", "did you mean vcot.gamma"),
        ("vcot.steps", "many", "takes int"),
        ("vcot.steps", "0", "above 0"),
        ("vcot.temperature", "0", "above 0"),
        ("vcot.gamma", "nan", "0 or more"),
        ("vcot.label_fraction", "nan", "from 0 to 1"),
        ("seed", "1" + "0" * 20, "from 0 to"),
        ("sweep.studies", "1", "name, points"),
        ("vcot.value_optimizer.name", "sgd", "adamw, muon"),
    ],
)
def test_invalid_override_raises_input_error(field, value, cause):
    with pytest.raises(InputError, match=cause):
        zen_cot.load_config("quickstart", {field: value})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "--config=quikstart"], "quickstart"),
        (["run", "--config=base_policy"], "lacks"),
        (["pretrain", "--config=quickstart"], "lacks"),
        (["train", "--config=quickstart", "--config.stage", "rl"], "scratchpad, prm, vcot"),
        (["run", "--config=smollm2_gsm8k", "--config.data.source=gsm8k:/no"], "/no does not exist"),
    ],
)
def test_invalid_input_prints_one_error_line(tmp_path, arguments, cause):
    process = run_cli(*arguments, f"--workdir={tmp_path}")
    assert (process.returncode, process.stdout) == (1, "")
    assert cause in process.stderr
    assert len(process.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("config.unlock().vcot.gama = 1", "did you mean vcot.gamma"),
        ("del config.unlock().vcot.gamma", "lacks vcot.gamma"),
        ("config.model = None", "model is null"),
        ("config = 5", "config .*own.py"),
    ],
)
def test_invalid_config_file_raises_input_error(tmp_path, change, cause):
    lines = ["import zen_cot", "config = zen_cot.load_config('quickstart')", change]
    (tmp_path / "own.py").write_text("\n".join([*lines, "get_config = lambda: config"]))
    with pytest.raises(InputError, match=cause):
        zen_cot.run(zen_cot.load_config(str(tmp_path / "own.py")), tmp_path)


def test_help_lists_the_flags():
    assert "--workdir" in run_cli("run", "--help", check=True).stdout
    assert "solve" in run_cli("--help").stdout


def test_train_prints_model_directory(tmp_path):
    overrides = ["--config.scratchpad.steps=1", "--config.mesh.data=1"]
    trained = run_cli("train", "--config=quickstart", f"--workdir={tmp_path}", *overrides)
    assert trained.stdout == f"{tmp_path}/scratchpad/model\n", trained.stderr


def test_compilation_cache_recovers_from_interrupted_write(tmp_path):
    (cache := tmp_path / "zen_cot/xla").mkdir(parents=True)
    (cache / "half-cache").write_bytes(b"x")
    env = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    flags = ["--model=embedded:prm_trunk", "--problem=x", "--max_new_tokens=1"]
    process = run_cli("solve", *flags, env=env | {"XDG_CACHE_HOME": str(tmp_path)})
    assert "Warning" not in process.stderr
    entries = {path.name.removesuffix("-cache") for path in cache.glob("*-cache")}
    timestamps = {path.name.removesuffix("-atime") for path in cache.glob("*-atime")}
    assert entries == timestamps != set()
