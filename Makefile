# Each target makes its own environment, from the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
# In the order of the files, so that the long ones do not come last.
PYTEST := $(BIN)/pytest --quiet --numprocesses 4 --dist loadfile --no-loadscope-reorder --maxfail 10
COUNTERPARTS := $(VENV)/.dev $(VENV)/ai-dynamo $(VENV)/xgrammar-0.1.32
DEMO = $(BIN)/trtllm-sidecar up HuggingFaceTB/SmolLM2-135M-Instruct --engine cpu --http-port 0 \
	--ask 'What is the capital of France?' $(ARGS)

# The tests start thousands of processes, and each would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-disagg unit test test-all test-grpcio test-plain test-versions mutants soak bench bench-kv bench-faults bench-answers bench-constraints bench-planner lint reference alerts stubs schema-compare pins

demo: $(VENV)/.cpu
	@$(DEMO)

demo-disagg: $(VENV)/.cpu
	@$(DEMO) --disagg

test: $(COUNTERPARTS)
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint test-plain
	$(PYTEST) -m "not exhaustive"

test-all: lint $(COUNTERPARTS) $(addprefix $(VENV)/,aiconfigurator trl litellm mcp)
	$(PYTEST) --hypothesis-profile exhaustive
	$(MAKE) --no-print-directory test-versions

test-grpcio: $(COUNTERPARTS)
	DYN_SIDECAR_GRPC_TRANSPORT=grpcio $(PYTEST) -m "not exhaustive"

# The folders are left out only to save reading them.
unit: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not integration" \
		$(addprefix --ignore=tests/,e2e deploy doctor dynamo_io)

mutants: $(COUNTERPARTS)
	$(BIN)/python scripts/mutants.py $(ARGS)

test-plain: $(VENV)/.dev
	$(BIN)/python scripts/versions.py plain

test-versions: $(VENV)/.dev $(VENV)/xgrammar-0.1.32
	$(BIN)/python scripts/versions.py $(ARGS)

bench: $(VENV)/.dev $(VENV)/dynamo-1.7.0.dev20261026 $(VENV)/aiperf/bin/aiperf
	$(BIN)/python -m benchmarks.heavy; heavy=$$?; \
	$(BIN)/python -m benchmarks.compare --aiperf $(abspath $(VENV))/aiperf/bin/aiperf $(ARGS) \
		&& exit $$heavy

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench-kv: $(VENV)/.dev
	$(BIN)/python -m benchmarks.kv_routing

bench-faults: $(VENV)/.dev
	$(BIN)/python -m benchmarks.faults $(ARGS)

bench-answers: $(VENV)/.dev
	$(BIN)/python -m benchmarks.answers $(ARGS)

bench-constraints: $(VENV)/.dev $(VENV)/xgrammar-0.1.32
	$(BIN)/python -m benchmarks.constraints $(ARGS)

bench-planner: $(VENV)/.dev
	$(BIN)/python -m benchmarks.planner

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.dev
	$(BIN)/python scripts/reference.py

# kustomize cannot put a plain rule file inside a resource.
alerts:
	{ printf '%s\n' '# `make alerts` writes this from rules.yaml.' \
		'apiVersion: monitoring.coreos.com/v1' 'kind: PrometheusRule' \
		'metadata:' '  name: trtllm-sidecar' 'spec:'; \
	sed '1d; s/^/  /' deploy/monitoring/rules.yaml; } > deploy/monitoring/alerts.yaml

stubs: $(VENV)/.dev
	$(BIN)/python scripts/schema.py generate

schema-compare: $(VENV)/.dev
	$(BIN)/python scripts/schema.py compare "$(UPSTREAM)"

pins:
	$(BIN)/python scripts/pins.py > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.cpu: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[cpu]'
	@touch $@

$(VENV)/.dev: $(VENV)/.cpu
	$(INSTALL) --editable '.[cpu,guided,tracing,eval,dev]'
	@touch $@

# NVIDIA's frontend and planner, for tests/deploy. One of its dependencies is on no public index.
$(VENV)/ai-dynamo: | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target $@ ai-dynamo==1.6.1

# Stands in for that dependency, for the planner's target sla. It needs Python 3.11 to 3.13.
$(VENV)/aiconfigurator: | $(BIN)/python
	-$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target $@ aiconfigurator-core==0.12.0

# TensorRT-LLM 1.3 has this one, and 1.4 the one in constraints.txt.
$(VENV)/xgrammar-0.1.32: | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target $@ xgrammar==0.1.32

# The newest Rust sidecar that installs.
$(VENV)/dynamo-%: | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target $@ ai-dynamo-runtime==$*

# For gpt-oss's chat template.
$(VENV)/trl: | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target $@ trl==1.20.0

# A client, which also holds gpt-oss's vocabulary. Its pins clash with Dynamo's.
$(VENV)/litellm: | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --target $@ litellm==1.115.1

# Public MCP servers, for their tools' schemas.
$(VENV)/mcp: | $(BIN)/python
	for server in mcp-server-git==2026.10.19 mcp-atlassian==0.23.1 excel-mcp-server==2.2.2; do \
		$(PYTHON) -m venv $@/$${server%==*} && \
		$@/$${server%==*}/bin/pip install --disable-pip-version-check $$server || exit 1; \
	done

# Its pins clash with ours.
$(VENV)/aiperf/bin/aiperf: | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/aiperf
	$(VENV)/aiperf/bin/pip install --disable-pip-version-check aiperf==0.13.0
