# uv finds or downloads this interpreter. A version or the path of an executable.
PYTHON ?= $(shell cat .python-version)
# For `bench`: a directory with gsm8k/, math/ and prm800k/. If there is none, they are downloaded.
DATA ?= $(wildcard ../shared/data)
# For `accelerator-check`: tpu, cuda, cuda12 or cpu. A TPU has one of these two device files.
ACCELERATOR ?= $(if $(shell command -v nvidia-smi),cuda,$(if $(wildcard /dev/accel0 /dev/vfio/0),tpu,cpu))

UV := $(or $(shell command -v uv),.venv-uv/bin/uv)
CREATE_VENV = $(UV) venv --quiet --clear --seed --python '$(PYTHON)'
INSTALL = $(UV) pip install --quiet --python .venv --compile-bytecode -c constraints.txt -e
BASE_MODELS = zen_cot/models/embedded

.PHONY: quickstart install install-dev test lint accelerator-check bench base-models constraints

quickstart: install
	.venv/bin/zen-cot run --config=quickstart --workdir=runs/quickstart

install: .venv/.installed

# Outside the checkout, where pyenv's python3 does not require the version in .python-version.
.venv-uv/bin/uv:
	cd / && python3 -m venv '$(CURDIR)/.venv-uv'
	.venv-uv/bin/pip install --quiet --quiet uv

.venv/.created: .python-version | $(UV)
	$(CREATE_VENV) .venv
	touch $@

.venv/.installed: .venv/.created setup.py constraints.txt | $(UV)
	$(INSTALL) '.[test]'
	touch $@

# Adds the linters, and transformers as the reference for the logit tests.
install-dev: .venv/.installed-dev

.venv/.installed-dev: .venv/.installed | $(UV)
	$(INSTALL) '.[lint,reference]'
	touch $@

test: install
	.venv/bin/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

lint: install-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# With JAX_PLATFORMS, a missing driver is an error, and not a silent fallback to the CPU.
accelerator-check: install
	$(if $(filter cpu,$(ACCELERATOR)),,$(INSTALL) '.[$(ACCELERATOR)]')
	JAX_PLATFORMS=$(ACCELERATOR:cuda12=cuda) .venv/bin/python benchmarks/speed/accelerator_check.py

bench: install .venv-trl/.installed .venv-tunix/.installed
	.venv/bin/python benchmarks/speed/compare.py --data='$(DATA)' --jobs='$(JOBS)'

.venv-%/.installed: benchmarks/speed/%-requirements.txt .python-version | $(UV)
	$(CREATE_VENV) .venv-$*
	$(UV) pip install --quiet --python .venv-$* --requirement $<
	touch $@

base-models: install
	.venv/bin/zen-cot pretrain --config=base_policy --workdir=runs/base_policy
	.venv/bin/zen-cot pretrain --config=base_prm_trunk --workdir=runs/base_prm_trunk
	cp runs/base_policy/model/* $(BASE_MODELS)/policy/
	cp runs/base_prm_trunk/model/* $(BASE_MODELS)/prm_trunk/

constraints: | $(UV)
	$(UV) pip compile setup.py --extra test --extra lint --extra reference --upgrade --universal \
		--python-version 3.13 --no-annotate --custom-compile-command 'make constraints' \
		--quiet --output-file constraints.txt
