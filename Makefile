# Every target but gpu-check installs what it needs into $(VENV).
PYTHON ?= python3
export VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Many container images set this. Packages are installed without bytecode, so each process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
# Two workers with one thread each: the test models are too small to use more.
PYTEST := -m pytest -n 2 --dist worksteal

# Installs and tests the other stacks, which tests/support/stacks.py lists, in $(VENV)-stacks.
ON_STACKS := PYTHONPATH=tests $(BIN)/python -m support.stacks
PEERS := $(VENV)-peers
MAKERS := $(VENV)-makers
LLAMA := $(VENV)-llama
OLLAMA := $(VENV)-ollama

.PHONY: install install-stacks demo test test-latest test-stacks counts quick lint benchmark gpu-wheels gpu-check
.PHONY: test-release test-slow test-more-stacks test-releases test-users chromium espeak llama-cpp ollama

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[demo,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/digits.py
	$(BIN)/fastmm report outputs/digits

$(VENV)-%/.installed: tests/stacks/%.txt $(INSTALLED)
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts --requirement $<
	$(if $(ALONE),$(@D)/bin/python -m pip install --quiet --no-deps $(ALONE))
	touch $@

# Other projects' packages, as second opinions. Each is installed without its dependencies, which the tests do not need.
$(PEERS)/.installed: ALONE := unsloth_zoo
$(MAKERS)/.installed: ALONE := qwen-tts==0.1.1

# What every change must pass. The other stacks download while the first tests run.
test: $(INSTALLED)
	$(MAKE) --jobs 2 install-stacks test-latest
	$(MAKE) --jobs 2 test-stacks counts

install-stacks: $(INSTALLED)
	$(ON_STACKS) --install-only ci

test-latest: $(INSTALLED) $(PEERS)/.installed $(MAKERS)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m 'not release'

# The oldest TRL, and a few cases on Colab's packages.
test-stacks: $(INSTALLED)
	$(ON_STACKS) ci

# Counts do not drift, so these benchmarks are tests too.
counts: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/launches.py
	$(BIN)/python benchmarks/instructions.py

# The rest, which takes hours. Run the parts that a change touches.
test-release: test-slow test-more-stacks test-releases test-users

# tests/release/, and the slower cases of other tests, such as each whole run on the GPU's stand-in.
test-slow: $(INSTALLED) $(PEERS)/.installed $(MAKERS)/.installed chromium espeak llama-cpp ollama
	PATH="$$PATH:$(CURDIR)/$(LLAMA)/bin:$(CURDIR)/$(OLLAMA)/bin" OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m release $(ARGS)

# It opens the pages in their tests, which are skipped where it cannot be installed.
chromium:
	@command -v chromedriver > /dev/null \
		|| (apt-get update -qq && apt-get install -qq --yes chromium chromium-driver) > /dev/null \
		|| echo "Chromium could not be installed."

# It speaks for the tests of the Whisper reward, which are skipped where it cannot be installed.
espeak:
	@command -v espeak-ng > /dev/null || (apt-get update -qq && apt-get install -qq --yes espeak-ng) > /dev/null \
		|| echo "espeak-ng could not be installed."

# It runs the GGUF export in its test, which is skipped where it cannot be installed.
llama-cpp:
	@command -v llama-mtmd-cli > /dev/null || test -x $(LLAMA)/bin/llama-mtmd-cli \
		|| micromamba create --quiet --yes --prefix $(CURDIR)/$(LLAMA) --channel conda-forge 'llama.cpp=*=cpu*' \
		|| echo "llama.cpp could not be installed."

# It renders the Modelfile's template in its tests, which are skipped where it cannot be installed.
ollama:
	@command -v ollama > /dev/null || test -x $(OLLAMA)/bin/ollama \
		|| micromamba create --quiet --yes --prefix $(CURDIR)/$(OLLAMA) --channel conda-forge 'ollama=*=cpu*' \
		|| echo "Ollama could not be installed."

# SFT and speech on older releases of TRL.
test-more-stacks: $(INSTALLED) $(MAKERS)/.installed
	$(ON_STACKS) more

# The exact update, and the options that releases treat differently, on each of the 30 releases of TRL.
test-releases: $(INSTALLED)
	$(ON_STACKS) releases

# Every family on Colab's, Kaggle's and the A40's packages, and in clean installs. It needs `python3.10` and `python3.12`.
test-users: $(INSTALLED) $(MAKERS)/.installed
	$(ON_STACKS) users

quick: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m 'not slow and not release'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fastmm
	$(BIN)/mypy benchmarks examples setup.py
	$(BIN)/lint-imports

benchmark: $(INSTALLED) $(MAKERS)/.installed counts
	$(BIN)/python benchmarks/step.py --steps 1 --chart docs/phases.png
	$(BIN)/python benchmarks/step.py --steps 1 perception-4bit zoom
	$(BIN)/python benchmarks/step.py --steps 1 questions
	$(BIN)/python benchmarks/step.py --steps 5 natural
	$(BIN)/python benchmarks/step.py --steps 1 trainers sizes
	$(BIN)/python benchmarks/calls.py
	$(BIN)/python benchmarks/evaluation.py
	$(BIN)/python benchmarks/learning.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/methods.py
	$(BIN)/python benchmarks/lengths.py
	$(BIN)/python benchmarks/rollout.py
	$(BIN)/python benchmarks/slots.py
	$(BIN)/python benchmarks/logprobs.py
	$(BIN)/python benchmarks/video.py
	$(BIN)/python benchmarks/layer.py
	$(BIN)/python benchmarks/speech.py $(MAKERS)/bin/python

# For a GPU machine with no network: see docs/gpu-check.md.
WHEELS ?= .wheels
gpu-wheels: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_wheels.py $(WHEELS) $(ARGS)

# Installs nothing and needs no network. It uses $(VENV) if that is there, and otherwise your Python with $(WHEELS).
gpu-check:
ifneq ($(wildcard $(INSTALLED)),)
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)
else
	$(PYTHON) benchmarks/gpu_check.py $(if $(wildcard $(WHEELS)/*.whl),--wheels $(WHEELS)) $(ARGS)
endif
