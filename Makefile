# Each target sets up what it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
FAULTS ?= 200
# How many tests run at once.
JOBS ?= 2
VLLM_VERSION ?= 0.36.0
# With VLLM_PYTHON, `make test-vllm` uses the vLLM of that Python, which must be able to serve, and changes nothing there.
VLLM_VENV := .venv-vllm-$(if $(VLLM_PYTHON),serving,$(VLLM_VERSION))
BIN := $(VENV)/bin
PROTO_VENV := .venv-proto
CLIENTS_VENV := .venv-clients
CLIENTS := openai-agents 'pydantic-ai-slim[openai,anthropic]' langchain langchain-openai langchain-anthropic litellm 'lm-eval[api]'
# `make gpu-report` installs nothing from the network. It takes the project's environment if there is one.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON))
GPU_VENV := .venv-gpu-machine
WHEELS ?= build/wheels
OUT ?= build/gpu-report
PROTOC = $(PROTO_VENV)/bin/python -m grpc_tools.protoc -Iproto --python_out=$(1) --pyi_out=$(1) \
	--grpc_python_out=$(1) proto/kvtier/v1/*.proto

# Tests start hundreds of processes, which must not each compile the source. Nor may one test's idle threads spin
# on the core that another test needs.
PYTEST = env -u PYTHONDONTWRITEBYTECODE OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses=$(JOBS)
LOOPBACK_ONLY = unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - env -u PYTHONDONTWRITEBYTECODE
# Makes an environment that sees the project's packages after its own.
PACKAGES_OF = "$$($(1)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
LAYERED_VENV = $(BIN)/python -m venv --clear --without-pip $(1) && \
	printf 'import site; site.addsitedir("%s")\n' $(call PACKAGES_OF,$(VENV)) > $(call PACKAGES_OF,$(1))/project.pth

.PHONY: demo test test-e2e test-triton test-deploy test-faults test-purges test-gpu vllm-env test-vllm test-clients \
	gpu-report gpu-wheels test-gpu-report lint proto check-proto lock lock-clients

demo: $(VENV)/installed
	$(BIN)/kvtier demo

test: $(VENV)/installed
	$(PYTEST) --dist=loadfile -m 'not (gpu or e2e or triton or deploy)'

test-e2e: $(VENV)/installed
	$(PYTEST) --dist=loadfile -m 'e2e and not gpu'

test-triton: $(VENV)/installed
	$(PYTEST) -m triton

test-deploy: $(VENV)/installed
	$(PYTEST) --dist=loadfile -m deploy

test-faults: $(VENV)/installed
	FAULTS=$(FAULTS) $(BIN)/pytest tests/faults --capture=no --timeout=0

test-purges: $(VENV)/installed
	SIMULATED_FAULTS=10000 $(BIN)/pytest tests/faults/test_simulated_fleet.py --capture=no --timeout=0

test-gpu: $(VENV)/installed
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch sees no CUDA device")'
	$(BIN)/pytest -m gpu

vllm-env:
	$(or $(VLLM_PYTHON),$(PYTHON)) tests/with_vllm/install.py $(VLLM_VENV) $(if $(VLLM_PYTHON),,$(VLLM_VERSION))

test-vllm: vllm-env
	$(LOOPBACK_ONLY) VLLM_SERVES=$(if $(VLLM_PYTHON),yes) $(VLLM_VENV)/bin/python -m pytest tests/with_vllm

test-clients: $(CLIENTS_VENV)/installed
	$(LOOPBACK_ONLY) OMP_WAIT_POLICY=PASSIVE SERVER_PYTHON=$(BIN)/python $(CLIENTS_VENV)/bin/python -m pytest tests/clients $(ARGS)

gpu-report:
	@site=$$(mktemp -d) && trap 'rm -r "$$site"' EXIT && trap 'exit 130' INT TERM && \
		$(GPU_PYTHON) tools/gpu_wheels.py unpack "$(WHEELS)" "$$site" && \
		PYTHONPATH="$$site:$(CURDIR):$(CURDIR)/workers:$(CURDIR)/router:$(CURDIR)/tools$${PYTHONPATH:+:$$PYTHONPATH}" \
		PYTHONDONTWRITEBYTECODE= $(GPU_PYTHON) -P -m kvtier_tools.gpu_report --out "$(OUT)" $(ARGS)

gpu-wheels: $(VENV)/installed
	$(BIN)/python tools/gpu_wheels.py pack "$(WHEELS)" $(WHEELS_PYTHON)

# The report on CPU, with only the wheels beside what a GPU machine has. That torch is built for this Python, not for 3.12.
test-gpu-report: gpu-wheels $(GPU_VENV)/installed
	$(BIN)/python tools/gpu_wheels.py pack $(GPU_VENV)/wheels $$($(GPU_VENV)/bin/python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
	env -u PYTHONPATH CUDA_VISIBLE_DEVICES= $(MAKE) gpu-report GPU_PYTHON=$(GPU_VENV)/bin/python WHEELS=$(GPU_VENV)/wheels

lint: $(VENV)/installed check-proto
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: $(PROTO_VENV)/installed
	$(call PROTOC,.)

check-proto: $(PROTO_VENV)/installed
	@out=$$(mktemp -d) && trap 'rm -r "$$out"' EXIT && $(call PROTOC,$$out) && \
		diff -r -x __init__.py -x __pycache__ "$$out/kvtier/v1" kvtier/v1 || \
		{ echo 'error: the stubs are stale; run `make proto`'; exit 1; }

# Locks the newest versions that pyproject.toml allows. Triton must be the version that this torch asks for.
lock:
	$(PYTHON) -m venv --clear .venv-lock
	.venv-lock/bin/pip install --quiet torch==2.13.0 triton==3.7.1 '.[dev]'
	{ echo '# Written by `make lock`. CUDA libraries are left to torch, which pins them.'; \
		.venv-lock/bin/pip freeze --exclude kvtier | grep -viE '^(nvidia|cuda)[-_]' | \
		sed -E 's/\+.*//; s/^triton==.*/&; sys_platform == "linux"/'; } > requirements/lock.txt
	rm -r .venv-lock

lock-clients: $(VENV)/installed
	$(call LAYERED_VENV,.venv-lock)
	.venv-lock/bin/python -m pip install --quiet --no-compile --no-warn-conflicts $(CLIENTS)
	{ echo '# Written by `make lock-clients`: the newest clients, and what they need beyond lock.txt.'; \
		.venv-lock/bin/python -m pip freeze --path $(call PACKAGES_OF,.venv-lock); } > requirements/clients.txt
	rm -r .venv-lock

$(VENV)/installed: requirements/lock.txt requirements/templates.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: set PYTHON to Python 3.11 or later")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements/lock.txt
	$(BIN)/pip install --quiet --no-deps --editable . -r requirements/templates.txt
	touch $@

# Today's typer brings pydantic along, which such a machine lacks.
$(GPU_VENV)/installed: requirements/gpu-machine.txt requirements/gpu-wheels.txt requirements/lock.txt
	$(PYTHON) -m venv --clear $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet --no-compile $$(grep '^torch==' requirements/lock.txt) -r requirements/gpu-machine.txt
	$(GPU_VENV)/bin/pip uninstall --quiet --yes -r requirements/gpu-wheels.txt
	touch $@

$(CLIENTS_VENV)/installed: requirements/clients.txt $(VENV)/installed
	$(call LAYERED_VENV,$(CLIENTS_VENV))
	$(CLIENTS_VENV)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts -r requirements/clients.txt
	touch $@

$(PROTO_VENV)/installed: requirements/proto.txt
	$(PYTHON) -m venv $(PROTO_VENV)
	$(PROTO_VENV)/bin/pip install --quiet -r requirements/proto.txt
	touch $@
