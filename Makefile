# `make demo` and `make test` need the Python that .python-version names, a C compiler and Java 17 or newer.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
PYTEST_ARGS ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYSPARK_PYTHON := $(abspath $(VENV))/bin/python
export SPARK_LOCAL_IP ?= 127.0.0.1

KERNEL_TESTS := tests/ext/gemm tests/ext/kernels tests/ext/test_program.py tests/ops tests/runtime tests/nn/layers/test_threshold.py \
	tests/preprocessing/test_image.py tests/ext/test_out_of_bounds_access.py tests/robustness/test_random_graphs.py

RUNNABLE_MODULES := import bigquant_spark as bq, sysconfig; \
	print(*(f"_kernels_{name}" + sysconfig.get_config_var("EXT_SUFFIX") for name in bq.available_kernel_sets()))

ARM := build/arm
ARM_TESTS := $(filter-out tests/runtime tests/robustness/test_random_graphs.py,$(KERNEL_TESTS))

# The glibc that pyarrow's wheels need too. auditwheel fails if the kernels need a newer one, and adds the tags of
# the older ones that suffice.
WHEEL_PLATFORM ?= manylinux_2_28_$(shell uname -m)
# The editable install's build directory, whose objects the wheel reuses.
BUILD_DIRECTORY = build/$$($(VENV)/bin/python -c 'import sys; print("cp%d%d" % sys.version_info[:2] + sys.abiflags)')

DEMO := build/demo
# The images that scikit-image ships.
IMAGES = $$($(VENV)/bin/python -c 'import skimage; print(skimage.data.data_dir)')/{chelsea,coffee,rocket,astronaut,motorcycle_left}.*

.PHONY: demo test test-arm hashes arm sanitize lint install wheel clean

demo: $(DEMO)/resnet-50.bq | install
	$(VENV)/bin/spark-submit --properties-file conf/local.conf jobs/score.py --model $< \
		--input "$(or $(INPUT),$(IMAGES))" --output $(DEMO)/labels --overwrite --top-k 3 --show 20

$(DEMO)/resnet-50.bq: | install
	mkdir -p $(DEMO)
	$(VENV)/bin/bigquant quantize microsoft/resnet-50 --output $@

test: install
	$(VENV)/bin/python -m pytest $(PYTEST_ARGS)

# The kernel tests under AddressSanitizer and UBSan, with guard pages around every buffer. Needs GCC on Linux.
sanitize: install
	$(VENV)/bin/meson setup --reconfigure build/sanitized -Db_sanitize=address,undefined -Db_lundef=false -Doptimization=1 -Ddebug=true
	$(VENV)/bin/ninja -C build/sanitized $$($(VENV)/bin/python -c '$(RUNNABLE_MODULES)')
	LD_PRELOAD="$$(cc -print-file-name=libasan.so) $$(cc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
		$(VENV)/bin/python -m pytest --capture=sys --sanitized build/sanitized $(KERNEL_TESTS) $(PYTEST_ARGS)

# The kernel tests on aarch64, under qemu-user. docs/testing.md lists what it needs.
test-arm: arm
	$(ARM)/python -m pytest -k 'not portable' $(ARM_TESTS) $(PYTEST_ARGS)

# The same models' outputs on every kernel set.
hashes: arm
	$(VENV)/bin/python -m pytest -qs --hub --arm=$(ARM)/python tests/ext/test_kernel_sets.py $(PYTEST_ARGS)

arm: $(ARM)/python | install
	$(ARM)/python -m pip install --quiet --no-deps --no-build-isolation --upgrade --root-user-action=ignore \
		--target $(ARM)/root/site-packages \
		-Cbuild-dir=$(ARM)/meson -Csetup-args=--cross-file=$(abspath $(ARM))/cross.ini .

$(ARM)/python: pyproject.toml .python-version tests/support/arm_python.sh | install
	rm -rf $(ARM)
	tests/support/arm_python.sh $(ARM)

lint: $(VENV)/lint-installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/cython-lint $(shell find ext -name '*.px[di]' -o -name '*.pyx')
	$(VENV)/bin/mypy
	@# -S leaves out the editable install's import hook, which would hide the source directory.
	PYTHONPATH=$$($(VENV)/bin/python -c 'import site; print(*site.getsitepackages())') \
		$(VENV)/bin/python -S $(VENV)/bin/lint-imports

# A manylinux wheel in dist/, for this Python version and CPU architecture. Needs Linux.
wheel: $(VENV)/build-tools-installed
	$(VENV)/bin/python -m pip install --quiet auditwheel patchelf
	rm -rf build/wheel
	$(VENV)/bin/python -m pip wheel --quiet --no-deps --no-build-isolation -Cbuild-dir=$(BUILD_DIRECTORY) --wheel-dir build/wheel .
	$(VENV)/bin/auditwheel repair --plat $(WHEEL_PLATFORM) --wheel-dir dist build/wheel/*.whl

install: $(VENV)/installed

$(VENV)/build-tools-installed: pyproject.toml .python-version
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet meson-python ninja Cython
	touch $@

# An editable install, which compiles the kernels again whenever ext/ has changed. pyspark comes first, as
# it is built from source too and needs the isolation that this build turns off.
$(VENV)/installed: $(VENV)/build-tools-installed
	$(VENV)/bin/python -m pip install --quiet pyspark
	$(VENV)/bin/python -m pip install --quiet --no-build-isolation --editable '.[test]'
	touch $@

$(VENV)/lint-installed: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --no-build-isolation --editable '.[lint]'
	touch $@

clean:
	rm -rf $(VENV) build dist
