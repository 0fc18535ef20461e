BIN := .venv/bin

.PHONY: demo test lint peers test-pytorchrl

demo: .venv/installed
	$(BIN)/relive train sac Pendulum-v1 --buffer per-ere

test: .venv/installed
	$(BIN)/python -m pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: setup.cfg constraints.txt
	python3 -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The other libraries that the benchmarks time. TorchRL needs the torch that it was built for.
peers: .venv/installed
	python3 -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	python3 -m venv .venv-torchrl
	.venv-torchrl/bin/python -m pip install --quiet torch==2.14.1 torchrl==0.15.0 'ray[rllib]'

# PyTorchRL pins old libraries, so its check has an environment of its own.
test-pytorchrl:
	python3 -m venv .venv-pytorchrl
	.venv-pytorchrl/bin/python -m pip install --quiet --constraint constraints.txt --editable . \
		gym==0.26.2 lz4 opencv-python-headless pandas pytest ray scipy
	.venv-pytorchrl/bin/python -m pip install --quiet --no-deps pytorchrl==3.2.15
	.venv-pytorchrl/bin/python -m pytest tests/test_pytorchrl_real.py
