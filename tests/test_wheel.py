import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from helpers import make_tiny_config

from zen_cot.config import flatten_fields

ROOT = Path(__file__).parents[1]


def test_installed_wheel_runs_quickstart_offline_without_checkout(tmp_path):
    def run_process(*arguments, **options):
        return subprocess.run(
            arguments, check=True, cwd=tmp_path, stdout=subprocess.PIPE, **options
        )

    source, environment = tmp_path / "source", tmp_path / "environment"
    ignore = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=ignore)
    offline_flags = ("--no-deps", "--no-index", "--no-build-isolation")
    run_process(sys.executable, "-m", "pip", "wheel", *offline_flags, source)
    shutil.rmtree(source)
    venv.create(environment, symlinks=True)
    (wheel,) = tmp_path.glob("*.whl")
    run_process(
        sys.executable,
        "-m",
        "pip",
        "--python",
        environment / "bin/python",
        "install",
        *offline_flags,
        wheel,
    )
    (site_packages,) = environment.glob("lib/*/site-packages")
    assert {path.name.partition("-")[0] for path in site_packages.iterdir()} == {"zen_cot"}

    # Reuses this environment's dependencies, without the checkout's editable install.
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    fields = dict(flatten_fields(make_tiny_config("unused").to_dict()))
    # VCoT stops unless the policy has learnt the format.
    fields |= {"scratchpad.steps": 150, "scratchpad.problems": 8}
    config_flags = [
        f"--config.{x}={fields[x]}" for x in fields if x.endswith((".steps", "problems"))
    ]
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), "http://127.0.0.1:1")
    result = run_process(
        *(
            environment / "bin/zen-cot",
            "run",
            "--config=quickstart",
            "--workdir=run",
            *config_flags,
        ),
        env=os.environ | proxies | {"HF_HUB_OFFLINE": "1", "JAX_NUM_CPU_DEVICES": "1"},
    )
    assert b"shortcuts (verifier)" in result.stdout
    assert "verifier</th>" in (tmp_path / "run/report/index.html").read_text()
