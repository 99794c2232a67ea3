"""The TPU launcher, against a fake gcloud: its two workers are directories, and its ssh is sh."""

import json
import os
import shlex
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
from helpers import run_cli

from zen_cot import InputError, load_config
from zen_cot.cloud import slices
from zen_cot.cloud.launcher import tpu

CHECKOUT = Path(__file__).parents[1]
SHELL_SENSITIVE = ["$(touch x); 'a b'", '`touch x` "$HOME"  * \\', "two\nlines", "", "--zone=-x"]

GCLOUD = """
import itertools, json, os, pathlib, shutil, subprocess, sys
root, arguments = pathlib.Path(os.environ["FAKE_ROOT"]), sys.argv[2:]
groups = "tpus tpu-vm queued-resources instance-groups managed instance-templates resource-policies"
verb, *words = itertools.dropwhile(groups.split().__contains__, arguments)
with open(root / "calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
if verb == os.environ.get("FAKE_FAILING_VERB"):
    sys.exit(3)
if verb == "list":
    print(json.loads(os.environ.get("FAKE_RESOURCES", "{}")).get(arguments[0], ""))
if verb == "list-instances":
    print("zen-worker1\\nzen-worker0")
if verb == "describe":
    print("https://policy")
flags = dict(word.partition("=")[::2] for word in words if word.startswith("-"))
worker, status = flags.get("--worker", "0"), 0
if arguments[0] in ("ssh", "scp"):  # Compute Engine addresses one VM.
    worker = words[verb == "scp"].removeprefix("zen-worker").removesuffix(":")
for home in root.glob("worker" + worker.replace("all", "*")):
    if verb == "scp":
        assert words[1] in ("zen:", f"zen-worker{worker}:")
        shutil.copy(words[0], home)
    if verb == "ssh":
        env = {"HOME": str(home), "PATH": str(root / "bin") + os.pathsep + os.defpath}
        script = ["/bin/sh", "-c", flags["--command"]]
        # Like ssh, this waits for as long as anything holds the streams.
        done = subprocess.run(script, cwd=home, env=env, capture_output=True, timeout=60)
        sys.stdout.buffer.write(done.stdout)
        sys.stderr.buffer.write(done.stderr)
        status |= done.returncode
sys.exit(status)
"""
JOB = """
import json, os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), sys.exit(143)))
print(json.dumps([sys.argv[1:], os.environ.get("HF_TOKEN")]))
if "--join" in sys.argv:  # Worker 1 has process 0.
    time.sleep(0.3)
    print(f"JAX process {1 - int(os.environ['HOME'][-1])} of 2")
time.sleep(100 * ("--wait" in sys.argv))
sys.exit(7)
"""
CONFIG = """
import pathlib, zen_cot
def get_config():
    config = zen_cot.default_config()
    pass
    return config
"""
PIP = 'test ! -e ~/no-pip || exit 1; mkdir -p tools/bin; cp "$(command -v uv)" tools/bin'
UV = """
printf '%s\\n' "$@" >>uv-arguments
case $1 in
venv) mkdir -p venv/bin; ln -sf /bin/sh venv/bin/python;;
pip) cp "$(command -v job)" venv/bin/zen-cot;;
esac
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """PATH holds only the fakes, so that no test can reach a real gcloud."""
    for directory in ("bin", "worker0", "worker1"):
        (tmp_path / directory).mkdir()
    python = f"#!{sys.executable} -S"
    programs = {"gcloud": python + GCLOUD, "job": python + JOB}
    programs |= {"python3": f"#!/bin/sh\n{PIP}", "uv": f"#!/bin/sh{UV}"}
    programs["sudo"] = '#!/bin/sh\ncase "$*" in *"install python3-pip") rm ~/no-pip;; esac'
    for name, text in programs.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("FAKE_ROOT", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def workers(root):
    """Each worker's directory, after `setup` from a wheel."""
    Path("zen_cot-1-py3-none-any.whl").touch()
    run_action("setup", source="zen_cot-1-py3-none-any.whl")
    yield [root / f"worker{index}/zen-cot" for index in range(2)]
    run_action("stop")


def run_action(action, name="zen", zone="us-east5-a", **options):
    return tpu(action, name, zone, **options)


def read_calls():
    return [" ".join(json.loads(line)) for line in Path("calls").read_text().splitlines()]


def wait_for_log(worker, line_count):
    deadline = time.monotonic() + 60
    while len(lines := (worker / "log").read_text().splitlines()) < line_count:
        assert time.monotonic() < deadline, lines
        time.sleep(0.02)
    return lines


@pytest.mark.parametrize(
    ("text", "name", "chips", "hosts"),
    [
        ("v4-8", "v4-8", 4, 1),
        ("v5p-256", "v5p-256", 128, 32),
        ("v5p-12288", "v5p-12288", 6144, 1536),
        ("v5e-8", "v5litepod-8", 8, 1),
        ("v5litepod-16", "v5litepod-16", 16, 4),
        ("v6e-1", "v6e-1", 1, 1),
        ("v6e-256", "v6e-256", 256, 64),
    ],
)
def test_slice_names_count_cores_or_chips(text, name, chips, hosts):
    hardware = slices.parse_slice(text)
    assert (hardware.name, hardware.chip_count, hardware.host_count) == (name, chips, hosts)


@pytest.mark.parametrize(
    "text", ["", "v3-8", "v5p", "v5p-4", "v4-200", "v6e-512", "v5e-0", "v4-8\n"]
)
def test_parse_slice_rejects_invalid_names(text):
    with pytest.raises(InputError):
        slices.parse_slice(text)


def test_create_builds_gcloud_command_for_each_request_type():
    run_action("create", tpu="v5e-16", spot=True)
    run_action("create", tpu="v5p-256", queued=True, project="example.com:lab")
    run_action("create", tpu="v6e-8", queued=True, spot=True, runtime="newer")
    assert read_calls() == [
        "compute tpus tpu-vm create zen --accelerator-type=v5litepod-16 --spot "
        "--version=v2-alpha-tpuv5-lite --zone=us-east5-a",
        "compute tpus queued-resources create zen --accelerator-type=v5p-256 --node-id=zen "
        "--runtime-version=v2-alpha-tpuv5 --zone=us-east5-a --project=example.com:lab",
        "compute tpus queued-resources create zen --accelerator-type=v6e-8 --spot --node-id=zen "
        "--runtime-version=newer --zone=us-east5-a",
    ]


@pytest.mark.parametrize(
    ("queue", "expected"),
    [
        ("zen-2", "tpu-vm delete zen"),
        ("other\nzen", "queued-resources delete zen --force"),
        ("projects/p/locations/z/queuedResources/zen", "queued-resources delete zen --force"),
    ],
)
def test_delete_finds_a_queued_request(queue, expected, monkeypatch):
    monkeypatch.setenv("FAKE_RESOURCES", json.dumps({"tpus": queue}))
    run_action("delete")
    assert read_calls()[1:] == [f"compute tpus {expected} --quiet --zone=us-east5-a"]


def list_template_flags(**options):
    (command, *_) = run_action("create", api="compute", dry_run=True, **options)
    return {flag for flag in command[5:] if not flag.startswith("--metadata=")}


def test_create_builds_a_multi_host_slice_in_compute_engine():
    run_action("create", api="compute", tpu="v5p-256", spot=True, project="lab")
    template, *calls = read_calls()
    assert template.startswith("compute instance-templates create zen-us-east5-a --")
    assert calls == [
        "compute resource-policies create workload-policy zen-us-east5-a --region=us-east5 "
        "--type=high-throughput --accelerator-topology=4x4x8 --project=lab",
        "compute resource-policies describe zen-us-east5-a --region=us-east5 "
        "--format=value(selfLink) --project=lab",
        "compute instance-groups managed create zen --size=32 --template=zen-us-east5-a "
        "--default-action-on-vm-failure=do-nothing --target-size-policy-mode=bulk "
        "--workload-policy=https://policy --zone=us-east5-a --project=lab",
        "compute instance-groups managed wait-until zen --stable --zone=us-east5-a --project=lab",
    ]


def test_instance_template_has_googles_flags_for_each_provisioning_model():
    on_demand = list_template_flags(tpu="v6e-8", disk_gib=500)
    assert on_demand == {
        "--machine-type=ct6e-standard-8t",
        "--threads-per-core=1",
        "--boot-disk-type=hyperdisk-balanced",
        "--boot-disk-size=500GB",
        "--image-project=ubuntu-os-accelerator-images",
        "--image-family=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e",
        "--maintenance-policy=TERMINATE",
        "--scopes=cloud-platform",
    }
    expected_flags = {
        ("spot", True): "--provisioning-model=SPOT --instance-termination-action=STOP",
        ("flex_start", "7d"): "--provisioning-model=FLEX_START --max-run-duration=7d "
        "--instance-termination-action=DELETE",
        ("reservation", "ours"): "--provisioning-model=RESERVATION_BOUND --reservation=ours "
        "--reservation-affinity=specific --instance-termination-action=DELETE",
    }
    for (option, value), expected in expected_flags.items():
        flags = list_template_flags(tpu="v6e-8", disk_gib=500, **{option: value})
        assert flags == on_demand | set(expected.split())
    assert "--machine-type=ct5p-hightpu-4t" in list_template_flags(tpu="v5p-8")
    assert "policy" not in str(run_action("create", api="compute", tpu="v5p-8")[1:])


def test_delete_removes_the_compute_engine_resources_that_exist(monkeypatch):
    with pytest.raises(InputError, match="no slice zen in us-east5-a"):
        run_action("delete", api="compute")
    resources = {"instance-groups": "other\nzen", "instance-templates": "zen-us-east5-a"}
    resources["resource-policies"] = "zen-us-east5-b"
    monkeypatch.setenv("FAKE_RESOURCES", json.dumps(resources))
    run_action("delete", api="compute")
    assert [call for call in read_calls() if " delete " in call] == [
        "compute instance-groups managed delete zen --quiet --zone=us-east5-a",
        "compute instance-templates delete zen-us-east5-a --quiet",
    ]


def test_compute_engine_job_gets_sigterm_from_the_shutdown_script(root, capfd):
    (root / "worker1/no-pip").touch()
    run_action("setup", api="compute", source=CHECKOUT)
    run_action("run", api="compute", arguments=["export", "--wait"])
    workers = [root / f"worker{index}/zen-cot" for index in range(2)]
    try:
        assert all("export" in wait_for_log(worker, 1)[0] for worker in workers)
        template = run_action("create", api="compute", tpu="v5p-16", dry_run=True)[0]
        (script,) = (x.split("=", 2)[2] for x in template if x.startswith("--metadata="))
        assert "," not in script
        script = script.replace("/home/*", f"{root}/worker1")
        subprocess.run(["/bin/sh", "-c", script], env={"PATH": os.defpath}, check=True, timeout=60)
        last_lines = [(worker / "log").read_text().splitlines()[1:] for worker in workers]
        assert last_lines == [[], ["exit status 143"]]
    finally:
        run_action("stop", api="compute")
    run_action("logs", api="compute", worker=1)
    assert "exit status 143" in capfd.readouterr().out
    with pytest.raises(InputError, match="has 2 workers"):
        run_action("logs", api="compute", worker=2)


def test_setup_uploads_only_build_inputs(root):
    for _ in range(2):
        run_action("setup", source=CHECKOUT)
    for index in range(2):
        source = root / f"worker{index}/zen-cot/source"
        assert (source / "launch/tpu.py").read_bytes() == (CHECKOUT / "launch/tpu.py").read_bytes()
        assert not [*source.glob(".*"), *source.glob("runs"), *source.rglob("*.pyc")]
        uv_arguments = (source.parent / "uv-arguments").read_text().splitlines()
        assert uv_arguments[-2:] == ["--constraint=source/constraints.txt", "./source[tpu]"]
        assert (uv_arguments.count("--clear"), uv_arguments.count("install")) == (1, 2)


def test_setup_replaces_an_environment_of_another_python(root):
    stale = root / "worker0/zen-cot/venv/bin"
    stale.mkdir(parents=True)
    (stale / "python").symlink_to("/bin/sh")
    run_action("setup", source=CHECKOUT)
    arguments = (root / "worker0/zen-cot/uv-arguments").read_text().splitlines()
    version = (CHECKOUT / ".python-version").read_text().strip()
    assert {"--clear", f"--python={version}"} <= set(arguments)


def test_setup_quotes_wheel_name(root):
    wheel = Path("-o host:$(touch x); 'a b'.whl")
    wheel.write_text("code")
    run_action("setup", source=wheel)
    worker = root / "worker1/zen-cot"
    assert (worker / "uv-arguments").read_text().splitlines()[-1] == f"./source/{wheel}[tpu]"
    assert (worker / "source" / wheel).read_text() == "code"
    assert not list(root.rglob("x"))


def test_run_passes_arguments_config_and_env_unchanged(root, workers, monkeypatch):
    secret = "hf_secret " + SHELL_SENSITIVE[0]
    monkeypatch.setenv("HF_TOKEN", secret)
    config = Path("host:$(touch x).py")
    config.write_text(CONFIG)
    run_action(
        "run", arguments=["train", "--config", str(config), *SHELL_SENSITIVE], env=["HF_TOKEN"]
    )
    for worker in workers:
        job_output, status = wait_for_log(worker, 2)
        arguments = ["train", "--config", "job/config.py", *SHELL_SENSITIVE, "--distributed"]
        assert (json.loads(job_output), status) == ([arguments, secret], "exit status 7")
        assert {file.name: file.read_text() for file in worker.glob("job/*")} == {
            "config.py": CONFIG
        }
    assert not [*root.rglob("x"), *root.rglob("*.tar")]
    assert "hf_secret" not in str(read_calls())


def write_user_code():
    Path("code/tasks").mkdir(parents=True)
    sources = {
        "code/tasks/game.py": "import rules",
        "code/tasks/rules.py": "import math",
        "code/tasks/unused.py": "",
        "code/invalid.py": "def",
        "rewards.py": "",
    }
    for name, source in sources.items():
        Path(name).write_text(source)


TASK = "code/tasks/game.py:Game"
TASK_FILES = {"code/tasks/game.py", "code/tasks/rules.py"}
STUDY = "config.sweep.studies = (('a', [{'vcot.reward': 'rewards.py:f'}, {'task': 'math'}]),)"


@pytest.mark.parametrize(
    ("arguments", "config_statement", "expected"),
    [
        (["evaluate", f"--task={TASK}"], "", TASK_FILES),
        (["run", "--config.task", TASK], "", TASK_FILES),
        (["train", "--config.vcot.reward=./rewards.py:f"], "", {"rewards.py"}),
        (["run", "--config.vcot.reward=rewards:f", "--config.task=a.b:C"], "", {"rewards.py"}),
        (["sweep", "--vary=vcot.reward=sum,rewards.py:f"], "", {"rewards.py"}),
        (["run"], f"config.task = {TASK!r}", TASK_FILES),
        (["run", "--config.task=math"], "config.task = 'missing.py:A'", set()),
        (["sweep"], STUDY, {"rewards.py"}),
        (
            ["sweep", '--config.sweep.studies=( ["a", [{"task": "rewards:A"}]] )'],
            "",
            {"rewards.py"},
        ),
        (["run", "--config.data.source=rewards.py:f"], STUDY, set()),
    ],
)
def test_run_uploads_task_and_reward_files(workers, arguments, config_statement, expected):
    write_user_code()
    Path("config.py").write_text(CONFIG.replace("pass", config_statement))
    config_flags = ["--config=config.py"] if config_statement else []
    run_action("run", arguments=[*arguments, *config_flags])
    for worker in workers:
        assert json.loads(wait_for_log(worker, 1)[0])[0][: len(arguments)] == arguments
        paths = [*worker.glob("*.py"), *worker.glob("code/**/*.py")]
        assert {str(path.relative_to(worker)): path.read_text() for path in paths} == {
            name: Path(name).read_text() for name in expected
        }


FILE_RELATIVE_TASK = "f'{pathlib.Path(__file__).parent}/" + TASK + "'"


@pytest.mark.parametrize(
    ("arguments", "config_statement", "expected"),
    [
        (["evaluate", "--task", "{root}/" + TASK], "", "{}"),
        (["run", f"--config.task=~/{TASK}"], "", "--config.task={}"),
        (["sweep", f"--vary=task=math,code/../{TASK}"], "", "--vary=task=math,{}"),
        (["run"], f"config.task = {FILE_RELATIVE_TASK}", "--config.task={}"),
        (
            ["sweep"],
            f"config.sweep.studies = (('a', [{{'task': {FILE_RELATIVE_TASK}}}], 1),)",
            '--config.sweep.studies=( ["a", [{"task": "{}"}], 1] )',
        ),
    ],
)
def test_run_relocates_files_outside_the_current_directory(
    root, workers, monkeypatch, arguments, config_statement, expected
):
    monkeypatch.setenv("HOME", str(root))
    write_user_code()
    Path("config.py").write_text(CONFIG.replace("pass", config_statement))
    config_flags = ["--config=config.py"] if config_statement else []
    run_action("run", arguments=[*(x.format(root=root) for x in arguments), *config_flags])
    remote_argument = json.loads(wait_for_log(workers[1], 1)[0])[0][-2]
    assert remote_argument == expected.replace("{}", f"external{root.resolve()}/{TASK}")
    for name in TASK_FILES:
        remote_file = workers[1] / f"external{root.resolve()}" / name
        assert remote_file.read_text() == Path(name).read_text()
    if "studies" in expected:
        config = load_config("quickstart", {"sweep.studies": remote_argument.partition("=")[2]})
        assert config.sweep.studies[0][2] == 1


@pytest.mark.parametrize(
    ("flag", "config_statement", "message"),
    [
        ("--config.task=typo.py:A", "", "typo.py is not a file"),
        ("--config.task=code/invalid.py:A", "", "invalid.py: SyntaxError"),
        ("--config.task={root}/typo.py:A", "", "typo.py is not a file"),
        ("", "raise ValueError", "config.py: ValueError"),
    ],
)
def test_run_rejects_user_code_that_it_cannot_upload(root, flag, config_statement, message):
    write_user_code()
    Path("config.py").write_text(CONFIG.replace("pass", config_statement))
    with pytest.raises(InputError, match=message):
        run_action("run", arguments=["run", "--config=config.py", flag.format(root=root)])
    assert not Path("calls").exists()


def test_upload_has_mode_0600(root, workers, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match="ssh zen exited with status 3"),
    ):
        patch.setenv("FAKE_FAILING_VERB", "ssh")
        run_action("run", arguments=["run"])
    with tarfile.open(root / "worker0/zen-cot.tar") as archive:
        assert archive.getmember("env").mode == Path(archive.name).stat().st_mode & 0o777 == 0o600


def test_job_detaches_and_holds_lock_until_stopped(workers, capfd):
    run_action("run", arguments=["run", "--config=zen_7b", "--wait"])
    for worker in workers:
        assert json.loads(wait_for_log(worker, 1)[0])[0][:2] == ["run", "--config=zen_7b"]
    for action, options in {"run": {"arguments": ["run"]}, "setup": {"source": CHECKOUT}}.items():
        with pytest.raises(InputError):
            run_action(action, **options)
        assert capfd.readouterr().err.count("a job is running") == 2
    run_action("stop")
    run_action("run", arguments=["sweep"])
    assert [json.loads(wait_for_log(worker, 3)[1])[0][0] for worker in workers] == [
        "sweep",
        "sweep",
    ]


@pytest.mark.parametrize("api", ["tpu", "compute"])
def test_logs_follow_jax_process_0_until_its_job_ends(workers, capfd, api):
    with pytest.raises(InputError):
        run_action("logs", api=api)
    assert "no job has run" in capfd.readouterr().err
    for worker, index in zip(workers, (0, 1), strict=True):  # An earlier job had other indices.
        (worker / "log").write_text(f"JAX process {index} of 8\n")
    run_action("run", api=api, arguments=["evaluate", "--join"])
    run_action("logs", api=api)
    output = capfd.readouterr().out
    assert "JAX process 0 of 2" in output and output.count("exit status 7") == 1
    run_action("logs", api=api, worker=0)
    assert "JAX process 1 of 2" in capfd.readouterr().out


def test_logs_show_every_worker_if_the_job_ends_before_joining(workers, capfd):
    run_action("run", arguments=["evaluate"])
    run_action("logs")
    assert capfd.readouterr().out.count("exit status 7") == 2


def test_run_before_setup_reports_error(capfd):
    with pytest.raises(InputError):
        run_action("run", arguments=["run"])
    assert "setup first" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("action", "options", "message"),
    [
        ("make", {}, "one of create"),
        ("create", {}, "needs a slice"),
        ("create", {"tpu": "v4-8", "runtime": "a b"}, "valid runtime"),
        ("create", {"api": "gke"}, "one of tpu, compute"),
        ("create", {"api": "compute", "tpu": "v5e-8"}, "use api=tpu for v5litepod-8"),
        ("create", {"api": "compute", "tpu": "v6e-8", "queued": True}, "no queued with api"),
        ("create", {"api": "compute", "tpu": "v6e-8", "flex_start": "a week"}, "valid duration"),
        ("create", {"api": "compute", "tpu": "v6e-8", "disk_gib": -1}, "valid disk_gib"),
        ("create", {"api": "compute", "tpu": "v6e-8", "spot": 1, "reservation": "a"}, "only one"),
        ("delete", {"name": "--help"}, "valid TPU name"),
        ("setup", {"name": "root@zen:/etc"}, "valid TPU name"),
        ("delete", {"zone": "-"}, "valid zone"),
        ("delete", {"project": "a b"}, "valid project"),
        ("delete", {"spot": True}, "takes no spot"),
        ("setup", {"source": "zen-cot"}, "neither a checkout"),
        ("run", {}, "after --"),
        ("run", {"arguments": ["grade"]}, "after --"),
        ("run", {"arguments": ["run", "--config=typo.py"]}, "not a file"),
        ("run", {"arguments": ["run"], "env": ["HF_TOKEN=secret"]}, "^env takes [a-z ]*$"),
        ("logs", {"worker": "0; ls"}, "valid worker"),
    ],
)
def test_invalid_input_is_rejected_before_any_gcloud_call(action, options, message):
    with pytest.raises(InputError, match=message):
        run_action(action, **options)
    assert not Path("calls").exists()


def test_failing_or_missing_gcloud_raises_input_error(monkeypatch):
    monkeypatch.setenv("FAKE_FAILING_VERB", "scp")
    with pytest.raises(InputError, match=r"tpu-vm scp .* exited with status 3"):
        run_action("run", arguments=["run"])
    assert len(read_calls()) == 1
    Path("bin/gcloud").unlink()
    with pytest.raises(InputError, match="not on PATH"):
        run_action("delete")


def test_dry_run_prints_commands_without_importing_jax(workers):
    env = os.environ | {"HF_TOKEN": "hf_secret", "PYTHONPROFILEIMPORTTIME": "1"}
    Path("config.py").write_text(CONFIG)
    arguments = ["run", "--config.seed=1", "--name=remote", *SHELL_SENSITIVE]
    launcher_arguments = ["tpu", "run", "--name=zen", "--zone=us-east5-a", "--env=HF_TOKEN"]
    call_count = len(read_calls())
    dry_run = run_cli(
        *launcher_arguments,
        "--dry_run",
        "--",
        *arguments,
        "--config=config.py",
        env=env,
        check=True,
    )
    assert len(read_calls()) == call_count
    assert "hf_secret" not in dry_run.stdout and " jax\n" not in dry_run.stderr
    run_cli(*launcher_arguments, "--", *arguments, "--config=config.py", env=env, check=True)
    assert " ".join(shlex.split(dry_run.stdout)) == " ".join(
        f"gcloud {x}" for x in read_calls()[call_count:]
    )
    expected = [*arguments, "--config=job/config.py", "--distributed"]
    assert json.loads(wait_for_log(workers[0], 1)[0]) == [expected, "hf_secret"]
