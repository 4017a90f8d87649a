PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: serve test lint bench stress openapi pins

serve: .venv/serve.done
	$(BIN)/segserve serve model_store

test: .venv/test.done
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/lint.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# WORKLOADS is a folder of Paddle exports and photos; docs/performance.md says what it holds.
bench: .venv/video.done $(if $(WORKLOADS),.venv-convert/done)
	PATH="$(CURDIR)/.venv-convert/bin:$$PATH" $(BIN)/python -m benchmarks.speed $(WORKLOADS) $(FLAGS)
	PATH="$(CURDIR)/.venv-convert/bin:$$PATH" $(BIN)/python -m benchmarks.fast_paths $(WORKLOADS) $(FLAGS)
	PATH="$(CURDIR)/.venv-convert/bin:$$PATH" $(BIN)/python -m benchmarks.start $(WORKLOADS)
	$(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.cutout
	$(BIN)/python -m benchmarks.video

stress: .venv/geo.done
	$(BIN)/python -m benchmarks.stress $(CASES)

openapi: .venv/serve.done
	$(BIN)/python -c 'import json, segserve.api.app as a; print(json.dumps(a.document(), indent=2))' \
		> openapi/openapi.json

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/serve.done: pyproject.toml requirements/dev.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c requirements/dev.txt -e .
	touch $@

.venv/%.done: pyproject.toml requirements/dev.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c requirements/dev.txt -e '.[$*]'
	touch $@ .venv/serve.done

# The one converter that needs no Paddle.
.venv-convert/done:
	$(PYTHON) -m venv .venv-convert
	.venv-convert/bin/python -m pip install -q paddle2onnx==1.1.0 six
	touch $@

# Needs uv. The accelerators' wheels replace onnxruntime, so their lists leave it out.
# An extra's list holds only what it adds, since the images install it on top of another.
PIN := uv pip compile -q --python-version 3.11 --no-header --no-annotate pyproject.toml
FLOORS := sed -nE '/^dependencies/,/^paddle/p' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/'
pins: SHELL := bash -eo pipefail
pins:
	$(PIN) --universal -o requirements/cpu.txt
	$(PIN) --universal --extra test --extra lint --extra webgpu -c requirements/cpu.txt -o requirements/dev.txt
	$(PIN) --extra test --extra clients --extra paddle -o requirements/tools.txt
	$(PIN) requirements/cuda.in --no-emit-package onnxruntime -o requirements/cuda.txt
	$(PIN) requirements/cann.in --no-emit-package onnxruntime -o requirements/cann.txt
	$(PIN) requirements/openvino.in --no-emit-package onnxruntime -o requirements/openvino.txt
	$(FLOORS) | $(PIN) --extra test --extra webgpu -c - -o requirements/lowest.txt
	for extra in geo tracing video; do \
		$(PIN) --extra $$extra -c requirements/dev.txt | grep -vwFf <(cut -d' ' -f1 requirements/cpu.txt) \
			> requirements/$$extra.txt; \
	done
