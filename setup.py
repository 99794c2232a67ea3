from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="zen-cot",
    version="0.2.0",
    description="Verified chain-of-thought training in JAX",
    long_description=Path("README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.13,<3.15",  # array-record has no build for 3.15.
    packages=[*find_packages(include=["zen_cot*"]), "zen_cot.experiments", "zen_cot.launch"],
    package_dir={
        "zen_cot": "zen_cot",
        "zen_cot.experiments": "experiments",
        "zen_cot.launch": "launch",
    },
    package_data={
        "zen_cot": ["py.typed", "__init__.pyi"],
        "zen_cot.reporting": ["*.html"],
        "zen_cot.models": ["embedded/*/*"],
    },
    entry_points={"console_scripts": ["zen-cot = zen_cot.launch.cli:main"]},
    install_requires=[
        "absl-py>=2.1",
        "array-record>=0.10",  # TFDS requires it on Linux only, but needs it on macOS too.
        "chardet>=7.9",
        "etils[epath,epath-gcs]",
        "filelock>=3.12",
        "flax>=0.12.8",
        "gcsfs>=2026.12",  # For conditional writes and read timeouts.
        "huggingface_hub>=1.0",
        "importlib_resources",  # TFDS imports it without saying so.
        "jax>=0.11",
        "jinja2>=3.1.6",
        "latex2sympy2-extended[antlr4-13-2]~=1.11.0",  # The grader extends a private class.
        "lazy_loader>=0.4",
        "matplotlib>=3.9",
        "ml_collections>=1.1",
        "numpy>=2",
        "optax>=0.2.8",
        "orbax-checkpoint>=0.12",
        "pooch>=1.8",
        "pyarrow",
        "python-calamine>=0.12",
        "requests",
        "safetensors>=0.7",
        "sympy>=1.14",
        "tensorboardX>=2.6",
        "tensorflow-datasets>=4.9.10",
        "tokenizers>=0.22,<1",  # 1.0 has another API, and transformers does not take it.
        "tqdm",
    ],
    extras_require={
        "tpu": ["jax[tpu]"],
        "cuda": ["jax[cuda13]"],
        "cuda12": ["jax[cuda12]"],  # For drivers before 580, and GPUs before Turing.
        "wandb": ["wandb>=0.22"],
        "notebook": ["ipywidgets>=7.7"],
        "test": [
            "ipykernel",
            "ipywidgets",
            "nbclient",
            "pytest",
            "pytest-xdist",
            "scipy",
            "setuptools",
            "wandb",
        ],
        "lint": ["mypy", "ruff"],
        "reference": ["math-verify>=0.9", "torch", "transformers>=5"],
    },
)
