PROFILE ?= full_shard
MODEL ?= HuggingFaceTB/SmolLM2-135M
PYTHON ?= python3
DEVICE ?= cuda

BIN := .venv/bin
INSTALLED := .venv/installed
SAMPLE := runs/python-topics.txt
STARTED := $(shell date +%Y%m%d-%H%M%S)

# A variable's text as one shell word, whatever it holds.
word_of = '$(subst ','\'',$(value $(1)))'

ifndef DATA
DATA := $(SAMPLE)
# Sized for a few minutes on a laptop. Your own DATA gets the trainer's defaults.
DEMO := --max_length 128 --batch_size 1 --learning_rate 2e-4 --save_at_end false \
	$(if $(findstring epochs,$(ARGS)),,--max_steps 12) --eval_fraction 0.01 --eval_on_start
endif
ifndef OUT
OUT := runs/$(basename $(notdir $(PROFILE)))-$(STARTED)
endif

.PHONY: install train lint test quick test-gpu test-oldest test-newest docs bench bench-data \
	bench-bucket bench-corpora bench-footprint bench-auto bench-polling bench-quality gpu-check faults slurm-test walkthroughs

install: $(INSTALLED)

# torch goes first and alone, so that no other package picks another build of it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(SAMPLE): | $(INSTALLED)
	@mkdir -p $(@D)
	@$(BIN)/python -X utf8 -c 'from pydoc_data.topics import topics; print(*topics.values())' > $@

train: $(INSTALLED) $(if $(DEMO),$(SAMPLE))
	$(BIN)/launcher train $(call word_of,DATA) --profile $(call word_of,PROFILE) \
		--model $(call word_of,MODEL) --output_dir $(call word_of,OUT) \
		$(if $(NPROC),--num_processes $(call word_of,NPROC)) $(DEMO) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Two workers: one computes while the other waits for a process or a collective.
PYTEST := pytest --numprocesses 2 --dist loadfile

# These two see no GPU, so that they test the same on every machine.
test: lint
	CUDA_VISIBLE_DEVICES= $(BIN)/$(PYTEST) -m "not gpu" $(ARGS)

quick: lint
	CUDA_VISIBLE_DEVICES= $(BIN)/$(PYTEST) -m "not gpu and not ranks" $(ARGS)

# Without a GPU every one of them would be skipped, and the target would pass.
test-gpu: $(INSTALLED)
	$(BIN)/python -c 'import torch; assert torch.cuda.device_count(), "torch finds no GPU"'
	$(BIN)/$(PYTEST) -m gpu $(ARGS)

# The lowest versions that pyproject.toml admits, and the newest. Each takes several GB.
test-oldest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-oldest test-newest: test-%: $(INSTALLED)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-$*
	$(BIN)/uv pip compile --quiet pyproject.toml --upgrade --resolution $(RESOLUTION) \
		--extra optim --extra qlora --extra plot --extra s3 --extra server --extra tensorboard -o .venv-$*/versions.txt
	$(BIN)/uv pip install --quiet --python .venv-$* --constraint .venv-$*/versions.txt \
		--compile-bytecode --editable '.[dev]'
	CUDA_VISIBLE_DEVICES= .venv-$*/bin/$(PYTEST) -m "not gpu" $(ARGS)

docs: $(INSTALLED)
	$(BIN)/launcher schema > accelerate_configs/profile.schema.json
	$(BIN)/launcher schema --markdown > docs/reference.md
	$(BIN)/launcher schema --codes > docs/codes.md

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.against_trainer $(ARGS)

bench-data: $(INSTALLED)
	$(BIN)/python -m benchmarks.preparation $(ARGS)

bench-auto bench-bucket bench-corpora bench-footprint bench-polling bench-quality: bench-%: $(INSTALLED)
	$(BIN)/python -m benchmarks.$* $(ARGS)

# It installs nothing: a GPU machine has its own torch, and may be offline.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --device $(DEVICE) $(ARGS)

faults: $(INSTALLED)
	$(BIN)/python -m benchmarks.faults $(ARGS)

walkthroughs: $(INSTALLED)
	$(BIN)/python -m benchmarks.walkthroughs $(ARGS)

slurm-test: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" benchmarks/slurm.sh
