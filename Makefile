PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
REAL := .venv-real
OLDER_NCCL := nvidia-nccl-cu12==2.27.5

.PHONY: help demo demo-page test golden reference lint bench bench-fleet faults real-jobs clean

help:
	@grep -E '^[a-z-]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 12

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -e .
	touch $@

$(VENV)/.developing: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[dev]'
	touch $@

# The last verdict is shown with its proof, and the others are cut short so that it stays on the screen.
demo: $(VENV)/.installed ## Show the verdicts on the sample logs
	@show() { printf '\n$$ fabricwatch diagnose sample_logs/%s\n' $$1; \
		$(BIN)/fabricwatch diagnose sample_logs/$$1 | sed -n "1,$$2p" | grep . || exit; }; \
	show healthy 1; show rank_missing 2; show compute_straggler 2; show network_congestion '/^Ranks seen/'

demo-page: $(VENV)/.installed ## Get one page from a real Prometheus and Alertmanager on loopback (STAY=1 keeps them up)
	@$(BIN)/python deploy/demo/page.py $(if $(STAY),--stay)

test: $(VENV)/.developing ## Run the tests; those for a program that is not installed are skipped
	$(BIN)/pytest -q -n 4 --dist worksteal

golden: $(VENV)/.developing ## Rewrite the golden scrapes, routes and verdicts; read the diff before you commit it
	REWRITE_GOLDEN=1 $(BIN)/pytest -q tests/test_golden.py tests/test_promises.py

reference: $(VENV)/.developing ## Rewrite the generated parts of docs/reference/
	$(BIN)/python docs/generate.py

lint: $(VENV)/.developing ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.developing ## Measure speed and memory against their targets (needs mtail)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/many_jobs.py
	$(BIN)/python benchmarks/review.py
	$(BIN)/python benchmarks/probe_cost.py

bench-fleet: $(VENV)/.developing ## Measure the fleet verdict and the rules on a real Prometheus
	$(BIN)/python benchmarks/fleet.py page
	$(BIN)/python benchmarks/fleet.py scale

faults: $(VENV)/.developing ## Kill the daemon 200 times, and soak it through 10,000 jobs
	$(BIN)/python benchmarks/kills.py 200
	$(BIN)/python benchmarks/soak.py 10000
	$(BIN)/python benchmarks/idle.py

$(REAL)/.installed: tests/real_jobs/requirements.txt Makefile
	$(PYTHON) -m venv $(REAL)
	$(REAL)/bin/pip install --quiet --disable-pip-version-check -r $<
	$(REAL)/bin/pip install --quiet --disable-pip-version-check --upgrade --target $(REAL)/older-nccl $(OLDER_NCCL)
	touch $@

real-jobs: $(VENV)/.developing $(REAL)/.installed ## Test against real PyTorch and NCCL (installs several GB)
	REAL_JOBS_PYTHON=$(abspath $(REAL))/bin/python $(BIN)/pytest -q tests/real_jobs

clean: ## Remove the virtual environments and caches
	rm -rf $(VENV) $(REAL) .mypy_cache .pytest_cache .ruff_cache dist
