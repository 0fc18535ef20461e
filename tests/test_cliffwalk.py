import json

import numpy as np

from benchmarks import cliffwalk


def test_one_of_the_chains_transitions_pays():
    rows = cliffwalk.filled_buffer(5, 1.0, np.random.default_rng(0)).take()
    assert len(rows["reward"]) == 2**6 - 2
    assert rows["obs"][rows["reward"] != 0].tolist() == [4]


def test_priorities_learn_the_chain_several_times_sooner_and_a_rerun_goes_on(tmp_path):
    def updates(name):
        return json.loads((tmp_path / "cliffwalk" / f"tabular-{name}-8.json").read_text())

    cliffwalk.main((8,), seeds=1, out=tmp_path)
    assert updates("uniform")[0] > 3 * updates("prioritized")[0]

    (tmp_path / "cliffwalk" / "tabular-uniform-8.json").write_text("[7]")
    cliffwalk.main((8,), seeds=2, out=tmp_path)
    assert updates("uniform")[0] == 7 and updates("uniform")[1] > 1000
