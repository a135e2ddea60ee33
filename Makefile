# Every target does its own set-up. It needs Python 3.11 and a C++ compiler.
PYTHON ?= python3.11
QUIET := --quiet --quiet --disable-pip-version-check
IN_PARALLEL := --numprocesses 2 --dist worksteal
BIN := .venv/bin
XLA_BIN := .venv-xla/bin
NATIVE := pyproject.toml $(shell find CMakeLists.txt adapters -name '*.cc' -o -name '*.h' -o -name CMakeLists.txt)

.PHONY: setup setup-xla test test-main test-xla lint demo demo-xla bench protos lock

setup: .venv/.project build/oldest-protobuf
setup-xla: .venv-xla/.project

.venv/.packages: requirements/main.txt
.venv-xla/.packages: requirements/xla.txt
.venv/.packages .venv-xla/.packages:
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(QUIET) -r $<
	touch $@

%/.project: %/.packages $(NATIVE)
	PATH="$(CURDIR)/$*/bin:$$PATH" $*/bin/pip install $(QUIET) \
		--no-build-isolation --no-deps --config-settings=build-dir=build/$(*:.%=%) --editable .
	touch $@

# The oldest protobuf that pyproject.toml allows, for a test of the generated stubs.
build/oldest-protobuf: | .venv/.packages
	$(BIN)/pip install $(QUIET) --no-deps --target $@ protobuf==4.25.0

test: test-main test-xla

# Tests start thousands of processes, two at a time: let them keep bytecode, and not spin idly.
test-main test-xla: export PYTHONDONTWRITEBYTECODE :=
test-main test-xla: export OMP_WAIT_POLICY := passive

# Some libraries get processes of their own: at import they fix settings, or load an LLVM.
test-main: setup setup-xla
	$(BIN)/pytest $(IN_PARALLEL) $(addprefix --ignore=tests/adapters/,torch_xla jax tvm trainers)
	$(BIN)/pytest $(IN_PARALLEL) tests/adapters/jax
	$(BIN)/pytest $(IN_PARALLEL) tests/adapters/tvm
	$(BIN)/pytest $(IN_PARALLEL) tests/adapters/trainers

test-xla: setup-xla
	PJRT_DEVICE=CPU $(XLA_BIN)/pytest $(IN_PARALLEL) tests/adapters/torch_xla
	$(XLA_BIN)/pytest $(IN_PARALLEL) tests/adapters/torch/test_compat.py tests/adapters/torch/test_modules.py

# mypy sees the three folders through links, under the names that they are installed by.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typed/debug_agent
	for name in adapters agent protos; do ln -sfn ../../../$$name build/typed/debug_agent/; done
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p debug_agent

demo: setup
	$(BIN)/python examples/demo.py

demo-xla: setup-xla
	PJRT_DEVICE=CPU $(XLA_BIN)/python examples/demo.py --xla

# The tools that the benchmarks compare with, kept out of the environment.
build/peers: requirements/peers.txt | .venv/.packages
	rm -rf $@
	$(BIN)/pip install $(QUIET) --no-deps --target $@ -r $<

bench: setup setup-xla build/peers
	$(BIN)/python -m benchmarks $(ONLY)

# An old generator on purpose: its stubs load on every protobuf from 4.25 on.
protos:
	test -d build/protoc || ($(PYTHON) -m venv build/protoc && build/protoc/bin/pip install --quiet \
		grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'protobuf<5')
	mkdir -p build/stubs
	PATH="$(CURDIR)/build/protoc/bin:$$PATH" python -m grpc_tools.protoc -Idebug_agent/protos=protos \
		$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=build/stubs) \
		debug_agent/protos/wire.proto
	cp build/stubs/debug_agent/protos/* protos/

# Pins what is installed. To add a package, list it in requirements/*.in and install it first.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements/main.txt
	$(XLA_BIN)/pip freeze --exclude-editable > requirements/xla.txt
