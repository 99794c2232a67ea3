"""What a saved model records about its training: its problems, and which outputs were trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zen_cot.runtime import storage

TRAINING_KEYS_FILE = "training_keys.bin"  # Each training problem's `Problem.key`.
_KEY_DTYPE = np.dtype("<u8")


def read_training_keys(directory: Path) -> np.ndarray:
    path = directory / TRAINING_KEYS_FILE
    return np.frombuffer(path.read_bytes() if path.exists() else b"", _KEY_DTYPE)


def write_training_keys(directory: Path, keys: np.ndarray) -> None:
    if keys.size:
        storage.write_file(directory / TRAINING_KEYS_FILE, keys.astype(_KEY_DTYPE).tobytes())


def read_stage_settings(model_directory: Path) -> dict[str, Any]:
    """Returns the settings.json of the stage that holds the model, or {} outside a stage."""
    path = model_directory.parent / "settings.json"
    is_in_stage = model_directory.name.startswith("model") and path.exists()
    return storage.read_json(path) if is_in_stage else {}


def read_scores_answer(directory: Path, model_settings: Mapping[str, Any]) -> bool:
    """Returns whether a PRM's score for the answer was trained."""
    if "scores_answer" in model_settings:
        return model_settings["scores_answer"]
    config = read_stage_settings(directory).get("config")
    return not config or infer_scores_answer(config)


def read_task_name(directory: Path, model_settings: Mapping[str, Any]) -> str:
    """Returns `Model.task_name`. Format 1 did not record it, so it follows from the data source."""
    if "task" in model_settings and "prompt_template" in model_settings:
        return model_settings["task"]
    source = read_stage_settings(directory).get("config", {}).get("data", {}).get("source", "")
    return "synthetic" if source.partition(":")[0] == "synthetic" else ""


def infer_scores_answer(config: Mapping[str, Any]) -> bool:
    """For format 1, which did not record it. The verifier labels sampled and generated answers."""
    source = config["prm"]["data"] or config["data"]["source"]
    return bool(config["prm"]["policy_problems"]) or source.partition(":")[0] == "synthetic"
