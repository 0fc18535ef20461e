"""The runner of the learning studies, and the two scenarios that they need."""

import json
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import storages
from algos import Settings, trainer
from algos.curves import Line
from algos.runs import Run
from benchmarks import learning, scenarios
from benchmarks.studies import STUDIES, Study

TINY = {"algorithm": "sac", "env": "Pendulum-v1", "steps": 20, "learning_starts": 16}
TINY |= {"hidden": (4,), "batch_size": 4, "eval_every": 10, "eval_episodes": 1}
TINY |= {"compile": False, "progress": False}


class InThisProcess(ThreadPoolExecutor):
    """Other processes would not see a study that a test adds."""

    kill_workers = ThreadPoolExecutor.shutdown


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(trainer, "plot_run", lambda *_: None)


@pytest.mark.parametrize("name", STUDIES)
def test_every_arm_is_a_valid_run_on_seeds_from_100(name):
    common, arms, seeds, *_ = STUDIES[name]
    assert seeds.start == 100
    for arm in arms.values():
        Settings(**common | arm).check(has_factory=False)


def test_a_study_goes_on_where_it_stopped(tmp_path, monkeypatch):
    arms = {"uniform": {"buffer": "uniform"}, "PER + ERE": {}}
    monkeypatch.setitem(STUDIES, "tiny", Study(TINY, arms, range(100, 102)))
    monkeypatch.setattr(learning, "ProcessPoolExecutor", InThisProcess)
    finished = {"arm": "uniform", "seed": 101, "curve": {"10": 7, "20": 8}}
    (tmp_path / "tiny.jsonl").write_text(json.dumps(finished) + "\n")
    (stopped := tmp_path / "tiny" / "per-ere-100").mkdir(parents=True)
    (stopped / "settings.json").write_text("{")

    learning.main(["tiny"], tmp_path)
    uniform, both = learning.read_lines("tiny", tmp_path)
    assert (uniform.seeds, both.seeds) == ([101, 100], [100, 101])
    assert uniform.curves[0] == ([10, 20], [7, 8]) and uniform.curves[1][0] == [10, 20]
    runs = sorted(run.name for run in (tmp_path / "tiny").iterdir())
    assert runs == ["per-ere-100", "per-ere-101", "uniform-100"]


def test_the_motor_reverses_at_the_change_for_training_and_evaluation(tmp_path, monkeypatch):
    make, torques = gym.make, []

    def recording(name):
        return gym.wrappers.TransformAction(make(name), lambda x: torques.append(x[0]) or x, None)

    monkeypatch.setattr(gym, "make", recording)
    monkeypatch.setattr(scenarios, "CHANGE_AT", 10)
    monkeypatch.setattr("algos.sac.GaussianPolicy.choose", lambda *_: np.ones((1, 1), "f4"))
    values = TINY | {"learning_starts": 0, "updates_per_step": 0.01, "out": tmp_path / "run"}
    scenarios.train_in_changing_world(values, tmp_path)
    assert torques == [1] * (10 + 200) + [-1] * (10 + 200)


def test_recovery_counts_from_the_change_and_a_run_may_never_recover():
    ((_, steps_to_recover),), change = STUDIES["change"].also, scenarios.CHANGE_AT
    steps = [change, change + 1000, change + 2000]
    curves = [-100, -900, -200], [-100, -200, -900], [-100, -900, -900]
    line = Line("", [0, 1, 2], [(steps, values) for values in curves])
    assert steps_to_recover(line, line) == "2,000 (1,000 to never)"


def test_one_teacher_serves_every_run_that_asks_for_it(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setitem(scenarios._TEACHER, "steps", 20)
    monkeypatch.delitem(scenarios._TEACHER, "learning_starts")
    for flag in "prefill", "demos":
        scenarios.train_with_teacher(TINY | {flag: "teacher", "out": tmp_path / flag}, tmp_path)
    (prefilled,) = tmp_path.glob("prefill/checkpoint/*.relive")
    assert len(storages.load(prefilled)) == 10 * 200 + 20
    assert len(storages.load(Run(tmp_path / "demos").demos_file)) == 10 * 200
