# Every target sets up what it needs. uv is installed into .tools unless it is on PATH.
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --frozen
# More than the cores of a small machine, since many tests wait for a lease or a timeout.
WORKERS ?= 4
PYTEST := $(RUN) pytest --dist worksteal
LINTS := lint-style lint-types lint-imports lint-protos check-stubs check-console

# Each process that a test starts would otherwise compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: console check-console browser run test lint format stubs check-stubs bench bench-reads bench-features bench-page eval eval-actions servers
.PHONY: stubs-typescript stubs-go test-clients chaos check-deploy sandbox record-release
.PHONY: docs check test-quick sync $(LINTS)

run: $(UV)
	$(RUN) --no-dev pilothouse chat $(ARGS)

check:
	$(MAKE) --no-print-directory -j 2 test-quick $(LINTS)

test-quick: sync servers sandbox tests/http/node_modules
	$(PYTEST) -q -n 2 --quick --durations 5 $(ARGS)

test: $(UV) servers browser sandbox console/node_modules tests/http/node_modules
	$(PYTEST) -n $(WORKERS) $(ARGS)

test-clients: stubs-typescript stubs-go
	scripts/install-client-tools grpcurl
	npm --prefix examples/typescript run --silent typecheck
	scripts/build-go-example
	$(RUN) pytest tests/clients $(ARGS)

lint:
	$(MAKE) --no-print-directory -j 2 $(LINTS)

lint-style: sync
	$(UV) lock --check
	$(RUN) ruff check
	$(RUN) ruff format --check

lint-types: sync
	$(RUN) mypy --strict

lint-imports: sync
	$(RUN) lint-imports

lint-protos: sync
	$(RUN) buf lint
	$(RUN) scripts/check-protos
	$(RUN) buf format --diff --exit-code

format: $(UV) console/node_modules
	npm --prefix console run --silent format
	$(RUN) ruff format
	$(RUN) ruff check --fix
	$(RUN) buf format --write

stubs: $(UV)
	$(RUN) scripts/generate-stubs
	$(MAKE) stubs-typescript stubs-go

docs: $(UV)
	$(RUN) python scripts/reference.py

stubs-typescript: $(UV) examples/typescript/node_modules
	$(RUN) scripts/generate-client-stubs typescript

stubs-go: $(UV)
	scripts/install-client-tools go
	$(RUN) scripts/generate-client-stubs go

check-stubs: sync
	$(RUN) scripts/check-stubs

record-release: $(UV) servers
	$(RUN) scripts/record-release $(ARGS)

bench: $(UV) servers
	$(UV) sync --quiet --frozen --project bench/peers --python "$$($(RUN) which python)"
	$(RUN) python -m bench $(ARGS)

bench-reads: $(UV) servers
	$(RUN) python -m bench.reads $(ARGS)

bench-features: $(UV)
	$(RUN) python -m bench.features $(ARGS)

bench-page: $(UV)
	$(RUN) python -m bench.report

chaos: $(UV) servers
	$(RUN) python -m chaos $(ARGS)

check-deploy: $(UV) servers
	$(RUN) scripts/check-deploy $(ARGS)

eval: $(UV)
	$(RUN) python -m bench.judge $(if $(DATA),--data $(DATA)) $(ARGS)

eval-actions: $(UV)
	$(RUN) python -m bench.actions $(ARGS)

console: console/node_modules
	node console/build.mjs

check-console: console/node_modules
	scripts/check-console

console/node_modules: console/package-lock.json
	npm --prefix console ci --ignore-scripts --no-audit --no-fund
	touch $@

tests/http/node_modules: tests/http/package-lock.json
	npm --prefix tests/http ci --ignore-scripts --no-audit --no-fund
	touch $@

examples/typescript/node_modules: examples/typescript/package-lock.json
	npm --prefix examples/typescript ci --ignore-scripts --no-audit --no-fund
	touch $@

sync: $(UV)
	$(UV) sync --quiet --frozen --inexact

sandbox:
	scripts/install-sandbox

browser:
	scripts/install-browser

servers:
	scripts/install-servers

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
