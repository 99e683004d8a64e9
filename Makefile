# Each target installs what it needs: the engine in .venv, and QGIS, without torch, in .qgis-*.
PYTHON ?= python3
QGIS ?= 3.44
TESTS ?= tests/engine

BIN := .venv/bin
ENGINE := .venv/.installed
QGIS_ENV := .qgis-$(QGIS)/.installed
WITH_QGIS := SIUPAN_PYTHON="$(CURDIR)/$(BIN)/python" tools/with_qgis .qgis-$(QGIS)
# The repository root is the plugin's package, so mypy needs it under an importable name.
UNPACKED := build/unpacked
RECIPE := PYTHONPATH=tools $(BIN)/python -m recipe --run-directory runs/weights
PYTEST := -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal
# uv does not read pip's variables, which can select a mirror or the CPU build of PyTorch.
UV_INSTALL := $(BIN)/uv pip install --quiet \
	$(addprefix --find-links ,$(PIP_FIND_LINKS)) $(addprefix --default-index ,$(PIP_INDEX_URL))

# Compiling every installed module takes minutes, so Python must cache those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-engine test-qgis test-qgis-3.34 test-setup test-gui \
	test-oldest test-newest engine qgis zip wheel weights bench

# make demo [PAN=pan.tif MS=ms.tif]
demo: $(QGIS_ENV)
	PYTHONPATH=. $(WITH_QGIS) python tools/demo.py demo "$$PAN" "$$MS"

# QGIS's installation, the plugin's tests and lint run in sequence on one core. The engine's tests
# run beside them at a lower priority, so that no core is idle at the end.
# Idle threads must not spin while the processes share the cores.
test: $(ENGINE) zip
	OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(MAKE) --jobs 2 test-qgis test-engine lint

lint: $(ENGINE) zip
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy -p siupan_core
	rm -rf $(UNPACKED) && $(BIN)/python -m zipfile -e dist/siupan.zip $(UNPACKED)
	MYPYPATH=$(UNPACKED) $(BIN)/mypy -p siupan.siupan_plugin -p siupan.algorithms
	MYPYPATH=tools $(BIN)/mypy tools
	$(BIN)/bandit --quiet --recursive $(UNPACKED)
	find $(UNPACKED) -type f -exec $(BIN)/detect-secrets-hook --no-verify {} +

test-engine: $(ENGINE)
	nice $(BIN)/python $(PYTEST) $(TESTS)

# The installed wheel, at each end of the ranges in pyproject.toml. Each downloads its own PyTorch.
test-oldest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-oldest test-newest: INSTALL = $(BIN)/uv pip install --python build/$@ --only-binary :all:
test-oldest test-newest: wheel
	$(BIN)/uv venv --clear --python $(PYTHON) build/$@
	$(INSTALL) --resolution $(RESOLUTION) --requirement pyproject.toml --extra dask
	$(BIN)/uv pip freeze --python build/$@ > build/$@/resolved.txt
	sed -n 's/==.*//p' requirements-dev.txt | \
		$(INSTALL) --constraint build/$@/resolved.txt --requirement - dist/siupan-*.whl
	PYTHONPATH= PYTHONSAFEPATH=1 build/$@/bin/python $(PYTEST) $(TESTS)

test-qgis: $(QGIS_ENV)
	$(WITH_QGIS) python -m pytest tests/plugin

test-qgis-3.34:
	$(MAKE) test-qgis QGIS=3.34

# Resolves the packages for each kind of machine, and sets up a new profile: up to 3 GB.
test-setup: $(QGIS_ENV)
	$(WITH_QGIS) python -m pytest tests/plugin -m download

# Needs xvfb-run. Leaves screenshots in build/gui.
test-gui: $(QGIS_ENV) zip
	rm -rf build/gui && mkdir -p build/gui
	QT_QPA_PLATFORM=xcb $(WITH_QGIS) xvfb-run --auto-servernum --server-args="-screen 0 1280x800x24" \
		qgis --nologo --noversioncheck --profiles-path build/gui \
		--globalsettingsfile tests/gui/settings.ini --code tests/gui/first_run.py

engine: $(ENGINE)

qgis: $(QGIS_ENV)

zip:
	$(PYTHON) tools/build_zip.py dist/siupan.zip

wheel: $(ENGINE)
	rm -f dist/siupan-*.whl
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

weights: $(ENGINE)
	$(if $(DATA),,$(error Name the training imagery: make weights DATA=DIRECTORY))
	$(RECIPE) archive $(DATA)
	$(RECIPE) fusion small --round-count 300 --batch-size 8 --sensor-count 12 --pool-size 12 \
		--generated-count 400 --copy-count 1 --start-fraction 0.5
	$(RECIPE) motion runs/weights/small.safetensors -o weights/siupan.safetensors

bench: $(ENGINE)
	$(BIN)/python benchmarks/speed.py tools
	$(BIN)/python benchmarks/speed.py features

$(ENGINE): requirements.txt requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet $$(grep ^uv== requirements-dev.txt)
	$(UV_INSTALL) --python .venv --requirement requirements-dev.txt --editable .
	touch $@

$(QGIS_ENV): tools/install_qgis.py | $(ENGINE)
	$(BIN)/python tools/install_qgis.py $(QGIS) $(@D)
	$(UV_INSTALL) --python $(@D)/bin/python pytest==9.2.0 pytest-qgis==5.0.2 pytest-timeout==2.4.0
	touch $@
