"""`relive train --actors`, and the private Ray that it starts."""

import importlib.util
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytest.importorskip("ray")

import ray
from ray._private import node, parameter

import storages
from algos import Settings, train
from algos.cli import main
from algos.runs import Run
from storages.distributed import cluster, connect

QUICK = {"hidden": (32, 32), "threads": 1, "progress": False, "eval_episodes": 2}
slow = pytest.mark.skipif("RELIVE_SLOW" not in os.environ, reason="set RELIVE_SLOW=1 to run it")


def stored(run):
    return [storages.load(path) for path in sorted(Run(run).shards_folder.glob("*/*.relive"))]


def named(processes, name):
    return [p for p in processes if is_alive(p) and "".join(p.cmdline()).startswith(name)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_run_stays_private_survives_kills_leaves_nothing_and_resumes(tmp_path):
    run = Run(tmp_path / "run")
    arguments = "train dqn CartPole-v1 --actors 2 --steps 10000000 --learning-starts 200 "
    arguments += "--window-base fill "
    arguments += f"--hidden 32 --eval-every 2000 --eval-episodes 1 --no-progress --out {run.folder}"
    command = psutil.Popen(
        [sys.executable, "-m", "algos", *arguments.split()], cwd=Path(__file__).parent.parent
    )

    def learn_until(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert command.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)

    def steps():
        rows = run.read_metrics() if (run.folder / "metrics.csv").exists() else []
        return max((row["steps"] for row in rows), default=0)

    try:
        learn_until(lambda: steps() > 1000 and len(named(command.children(True), "ray::Act")) == 2)
        processes = command.children(recursive=True)
        addresses = cluster.listening([command, *processes])
        assert len(addresses) >= 5 and all(cluster.is_loopback(host) for host, _ in addresses)
        assert not [p for p in processes if is_alive(p) and "dashboard.py" in str(p.cmdline())]
        (control_store,) = (p for p in processes if p.name() == "gcs_server")
        variables = control_store.environ()
        assert variables["RAY_USAGE_STATS_ENABLED"] == "0" and variables["RAY_AUTH_MODE"] == "token"

        for victim in *named(processes, "ray::Actor"), *named(processes, "ray::Shard"):
            victim.kill()
        killed_at = steps()
        learn_until(lambda: steps() > killed_at + 1500)
        processes += command.children(recursive=True)
    finally:
        if command.poll() is None:
            command.terminate()
        code = command.wait(120)
    assert code == 143 and not list(filter(is_alive, processes))

    learner = run.read_checkpoint()
    saved, before = learner["progress"]["steps"], sum(map(len, stored(run.folder)))
    assert before > 0
    result = train(Settings("dqn", "CartPole-v1", out=run.folder, resume=True, steps=saved + 256))
    assert result["steps"] == saved + 256
    owed = int(learner["progress"]["updates_owed"])  # the signal may have cut a round short
    assert result["updates"] == learner["algorithm"]["_extra_state"]["num_updates"] + owed + 64
    assert sum(map(len, stored(run.folder))) >= before + 256
    assert {shard.settings["window_base"] for shard in stored(run.folder)} == {"fill"}
    assert "RAY_AUTH_TOKEN" not in os.environ and not ray.is_initialized()


def test_recurrent_sac_trains_on_sequences_from_an_actor(tmp_path, capsys):
    options = {"steps": 384, "learning_starts": 200, "updates_per_step": 1 / 16, "num_proc": 2}
    settings = Settings(
        "sac", "Pendulum-v1", actors=1, recurrent=True, out=tmp_path, **QUICK, **options
    )
    assert train(settings)["updates"] == 16
    (shard,) = stored(tmp_path)
    assert len(shard) >= 384 and shard.sample(32).state[0].any()
    assert shard.settings["window_base"] == "capacity"
    assert main(["inspect", str(tmp_path), "--plot", str(tmp_path / "chances.png")]) == 0
    assert f"{len(shard)} of 1,000,000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shards 2", "need --actors"),
        ("--actors 1 --shards 2", "at most --actors"),
        ("--actors 1 --prefill demos", "--prefill cannot"),
        ("--actors 1 --ray-address 127.0.0.1:{port}", "no Ray answers"),
    ],
)
def test_bad_settings_get_one_line_and_leave_no_run(tmp_path, capsys, arguments, message):
    with socket.socket() as deaf:  # ours, and not listening
        deaf.bind(("127.0.0.1", 0))
        arguments = arguments.format(port=deaf.getsockname()[1]).split()
        assert main(["train", "dqn", "CartPole-v1", "--out", str(tmp_path), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_a_missing_extra_is_named(capsys, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["train", "dqn", "CartPole-v1", "--actors", "1"]) == 2
    assert "the 'ray' extra" in capsys.readouterr().err


def test_a_ray_that_would_listen_on_the_network_is_stopped(monkeypatch):
    sockets = iter([[], [("0.0.0.0", 1234)]])
    monkeypatch.setattr(cluster, "listening", lambda _: next(sockets))
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(OSError, match=r"listens on 0\.0\.0\.0"), connect():
        pass
    assert set(psutil.Process().children(recursive=True)) <= before


@slow
def test_dqn_learns_across_two_nodes(tmp_path):
    """The command joins by address a head with no CPUs, whose second node has four."""
    with connect():
        address = ray.get_runtime_context().gcs_address
        options = {"node_ip_address": "127.0.0.1", "num_cpus": 4, "object_store_memory": 1 << 28}
        second = node.Node(parameter.RayParams(gcs_address=address, **options), head=False)
        try:
            arguments = "train dqn CartPole-v1 --actors 2 --shards 2 --steps 10000 --hidden 64 64 "
            arguments += f"--learning-rate 3e-3 --no-progress --ray-address {address} --out"
            command = [sys.executable, "-m", "algos", *arguments.split(), tmp_path]
            subprocess.run(command, check=True, cwd=Path(__file__).parent.parent)
            sockets = cluster.listening(psutil.Process().children(recursive=True))
            actors = ray._private.state.actors().values()
        finally:
            second.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
    assert all(cluster.is_loopback(host) for host, _ in sockets)
    assert [actor["Address"]["NodeID"] for actor in actors] == [second.node_id] * 4
    assert all(len(shard) > 1000 for shard in stored(tmp_path))
    assert json.loads((tmp_path / "result.json").read_text())["steps"] >= 10_000
    returns = [row["eval_return"] for row in Run(tmp_path).read_metrics() if "eval_return" in row]
    assert statistics.fmean(returns[-3:]) > 100  # random play gets 22
