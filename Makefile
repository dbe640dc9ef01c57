# Each target makes its own virtual environment, .venv-NAME, on first use.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# Tests often wait, so it takes three processes to keep two cores busy.
PARALLEL = --numprocesses 3 --dist loadfile
PYTEST = pytest $(PARALLEL) $(ARGS)

# Many containers set this, and then every worker compiles vecenv anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint quick test floors chaos third-party train bench clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

quick: lint
	.venv-test/bin/$(PYTEST) @tests/quick.txt

test: lint
	.venv-test/bin/$(PYTEST)

floors: .venv-floors/ready
	.venv-floors/bin/$(PYTEST) @tests/quick.txt

# ARGS go to the saboteur.
chaos: .venv-test/ready
	.venv-test/bin/pytest $(PARALLEL) -m matrix
	.venv-test/bin/python -m tests.chaos $(ARGS)

third-party: .venv-third-party/ready
	.venv-third-party/bin/pytest -m '' tests/engine/test_third_party.py

train: .venv-train/ready
	.venv-train/bin/vecenv train doom/basic --out out/basic $(ARGS)

# PufferLib's last vectoriser of Python envs runs well without the old versions that it asks for.
# Of LevDoom, only the maps are needed.
bench: .venv-bench/ready
	.venv-bench/bin/pip install --quiet --no-deps pufferlib-core==3.0.23 levdoom==1.0.3
	.venv-bench/bin/python -m benchmarks $(ARGS) --chart

clean:
	rm -rf .venv-demo .venv-test .venv-floors .venv-third-party .venv-train .venv-bench
	rm -rf build dist out vecenv.egg-info vecenv/_core/*.so

.venv-test/ready: EXTRAS = [dev]
.venv-third-party/ready: EXTRAS = [third-party]
.venv-train/ready: EXTRAS = [train]
.venv-bench/ready: EXTRAS = [bench]
.venv-floors/ready: EXTRAS = [quick]
.venv-floors/ready: PINS = --constraint .venv-floors/pins.txt
.venv-floors/ready: .venv-floors/pins.txt

# Every floor but torch's becomes a pin. OpenCV's also holds for its headless build.
.venv-floors/pins.txt: setup.cfg
	mkdir -p $(@D)
	sed -nE '/ torch>=/d; s/^ +([a-z0-9-]+)>=/\1==/p; s/^opencv-python/&-headless/p' $< >$@

# opencv-python needs libGL, which bare servers lack. There the headless build replaces it.
.venv-%/ready: setup.cfg setup.py vecenv/_core/frame_kernel.c
	$(PYTHON) -m venv $(@D)
	$(if $(EXTRAS),$(@D)/bin/pip install --quiet "$(TORCH)")
	$(@D)/bin/pip install --quiet $(PINS) --editable ".$(EXTRAS)"
	$(@D)/bin/python -c "import cv2" 2>/dev/null || { \
		$(@D)/bin/pip uninstall --quiet --yes opencv-python && \
		$(@D)/bin/pip install --quiet $(PINS) --force-reinstall --no-deps opencv-python-headless; }
	touch $@
