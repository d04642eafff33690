# Every target does its own set-up: Python packages in .venv, and Quarto (for lint, readme and docs) in .tools.
PYTHON ?= python3
TOOLS ?= .tools
OLDEST ?= .venv-oldest
OLDEST_PYTHON ?= python3.12
OUT ?= runs/gpu
SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
export PATH := $(CURDIR)/.venv/bin:$(PATH)

INSTALLED := .venv/.installed
TUTORIALS ?= nbs/tutorials

# Use the Quarto on PATH, or else install one. Left to itself, nbdev would install it with sudo.
ifeq ($(shell command -v quarto),)
QUARTO := $(TOOLS)/bin/quarto
WITH_QUARTO := micromamba run --prefix "$(abspath $(TOOLS))"
endif

# Starts a command in a scratch copy of the project that holds the given files, so that a check changes nothing here.
# tar is given files alone, since it fails on a folder that changes while another target runs.
in_copy = copy=$$(mktemp -d); trap 'rm -rf "$$copy"' EXIT; \
	find settings.ini _quarto.yml $(1) \( -name runs -o -name __pycache__ \) -prune -o ! -type d -print0 \
	| tar -cf - --null -T - | tar -xf - -C "$$copy"; cd "$$copy"
render_readme = $(call in_copy,nbs/index.ipynb nbs/*.yml nbs/*.lua nbs/*.png); $(WITH_QUARTO) nbdev_readme 2>log || { cat log; exit 1; }

# nbs/definitions.py takes the place of nbdev's show_doc. The steps that drop exported and hidden cells move after it.
SITE_SETTINGS := "skip_procs = add_show_docs,exec_show_docs,rm_export,hide_,add_fold,mv_exports" \
	"procs = definitions:Definitions $(addprefix nbdev.processors:,exec_show_docs rm_export hide_)"

.PHONY: help install tools demo test test-notebooks test-python test-oldest test-package sweep tutorials \
	gpu gpu-check gpu-speed lint lint-code lint-export lint-readme export readme docs

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{ printf "%-14s%s\n", $$1, $$2 }'

install: $(INSTALLED) ## Make .venv, with the tested versions of everything

$(INSTALLED): constraints.txt settings.ini setup.py
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	touch $@

tools: $(TOOLS)/bin/quarto ## Install Quarto and llama.cpp from conda-forge into .tools

$(TOOLS)/bin/quarto:
	@command -v micromamba >/dev/null || { echo "This needs Quarto on PATH, or micromamba to install it." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(abspath $(TOOLS))" --override-channels --channel conda-forge \
		quarto=1.9.38 "llama.cpp=*=cpu*"

demo: $(INSTALLED) ## Make a chat model's file for llama.cpp under a third of its size, in runs/demo
	entrenar compress HuggingFaceTB/SmolLM2-135M-Instruct --size 85MB --format gguf --time 5m --out runs/demo --overwrite

test: test-notebooks test-python ## Run the notebooks and pytest

test-notebooks: $(INSTALLED)
	OMP_NUM_THREADS=1 python tests/run_notebooks.py

test-python: $(INSTALLED)
	pytest

test-oldest: $(OLDEST)/.installed ## Run pytest on Python 3.12, with the oldest versions that settings.ini allows
	PATH="$(abspath $(OLDEST))/bin:$$PATH" python -m pytest

$(OLDEST)/.installed: settings.ini setup.py
	test -x $(OLDEST)/bin/pip || $(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST)/bin/python --resolution lowest-direct --editable ".[all]"
	$(OLDEST)/bin/pip install --quiet pytest hypothesis scikit-learn markdown-it-py
	touch $@

test-package: $(INSTALLED) ## Build a wheel from the sdist and run it in a new environment
	pytest -m packaging tests/test_packaging.py

sweep: $(INSTALLED) ## Run the cases that `make test` leaves out: every verb on every family
	pytest -m sweep

# These install nothing: they use .venv if there is one, and otherwise the machine's own Python.
on_gpu = PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu.py $(1) --out "$(OUT)" $(ARGS)

gpu: ## On a CUDA card, run gpu-check and gpu-speed. Nothing is downloaded
	$(call on_gpu,check speed)

gpu-check: ## Check every verb and task on the card against the CPU
	$(call on_gpu,check)

gpu-speed: ## Time large jobs on the card, beside the peers that are installed
	$(call on_gpu,speed)

tutorials: $(INSTALLED) ## Run every tutorial at reduced size (downloads models)
	ENTRENAR_QUICK=1 python tests/run_notebooks.py $(TUTORIALS)

lint: lint-code lint-export lint-readme ## ruff, mypy, the layers, and that entrenar/ and README.md are fresh

lint-code: $(INSTALLED)
	ruff check
	ruff format --check
	mypy
	lint-imports --no-logo

lint-export: $(INSTALLED)
	@$(call in_copy,nbs); nbdev_export; \
	diff -ru --exclude=__pycache__ --exclude=py.typed --exclude='*.json*' --exclude='*.txt' --exclude='*.jinja' "$(CURDIR)/entrenar" entrenar \
		|| { echo "entrenar/ differs from the notebooks. Run: make export" >&2; exit 1; }

lint-readme: $(INSTALLED) $(QUARTO)
	@$(render_readme); diff -u "$(CURDIR)/README.md" README.md \
		|| { echo "README.md differs from nbs/index.ipynb. Run: make readme" >&2; exit 1; }

export: $(INSTALLED) ## Clean the notebooks and write entrenar/ from them, dropping stale modules
	nbdev_clean
	@$(call in_copy,nbs); nbdev_export; \
	find "$(CURDIR)/entrenar" -name '*.py' -delete; cp -R entrenar "$(CURDIR)"

readme: $(INSTALLED) $(QUARTO) ## Write README.md from nbs/index.ipynb
	@$(render_readme); cp README.md "$(CURDIR)"

docs: $(INSTALLED) $(QUARTO) ## Build the site into _docs and check its links
	@$(call in_copy,nbs entrenar README.md); printf '%s\n' $(SITE_SETTINGS) >> settings.ini; \
	PYTHONPATH="$$PWD/nbs" $(WITH_QUARTO) nbdev_docs; \
	rm -rf "$(CURDIR)/_docs"; mv _docs "$(CURDIR)"
	pytest -m site tests/test_site.py
