"""The notebooks' install cell, with pip replaced. Versions are from googlecolab/backend-info."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

(CELL_SOURCE,) = {
    cell.source
    for path in Path(__file__).parents[1].glob("colabs/*.ipynb")
    for cell in nbformat.read(path, 4).cells
    if "install" in cell.metadata.get("tags", ())
}
COLAB = {"numpy": "2.1.3", "jax": "0.11.1", "jaxlib": "0.11.1", "ipywidgets": "7.7.1"}
OLD_COLAB = COLAB | {"jax": "0.7.2", "jaxlib": "0.7.2"}
PINS = ["numpy==2.1.3", "jax==0.11.1", "jaxlib==0.11.1"]


def run_install_cell(monkeypatch, installed, upgrades=()):
    """Returns the requirements that the cell passed to pip."""
    versions, requirements = dict(installed), []

    def run_pip(command, **_):
        requirements.extend(command[command.index("--quiet") + 1 :])
        versions.update(upgrades)
        return SimpleNamespace(returncode=0)

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", run_pip)
        patch.setattr(sys, "modules", dict(sys.modules))
        patch.setattr(
            metadata, "distributions", lambda: [SimpleNamespace(name=x) for x in versions]
        )
        patch.setattr(metadata, "version", versions.get)
        patch.setattr(metadata, "packages_distributions", lambda: {"absl": ["absl_py"]})
        exec(CELL_SOURCE, {"SOURCE": "source"})
    return requirements


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        (COLAB, ["source", *PINS]),
        (COLAB | {"jax-cuda13-plugin": "0.11.1"}, ["source", *PINS]),
        (COLAB | {"libtpu": "0.0.50"}, ["source", *PINS]),
        (OLD_COLAB | {"jax_cuda12_plugin": "0.7.2"}, ["source", "jax[cuda12]", PINS[0]]),
        (OLD_COLAB | {"libtpu": "0.0.21"}, ["source", "jax[tpu]", PINS[0]]),
        ({}, ["source", "ipywidgets"]),
        ({"zen_cot": "0.2.0"}, []),
    ],
)
def test_install_cell_pins_numpy_and_keeps_jax_with_its_plugin(monkeypatch, installed, expected):
    assert run_install_cell(monkeypatch, installed) == expected


def test_install_cell_requests_a_restart_if_an_imported_package_is_upgraded(monkeypatch):
    with pytest.raises(RuntimeError, match=r"absl-py.*restart"):
        run_install_cell(monkeypatch, COLAB | {"absl-py": "2.0.0"}, {"absl-py": "2.5.1"})
