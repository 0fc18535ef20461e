"""The pictures of runs and of buffers, and the table that compares runs."""

import re

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy import stats

import storages
from algos import Settings, plots
from algos.cli import main
from algos.runs import Run
from tests.helpers import count_up, make


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def relive(command):
    return main(command.split())


@pytest.fixture
def figures(monkeypatch):
    """The figures that would be saved, laid out."""
    drawn = []

    def keep(figure, path):
        FigureCanvasAgg(figure)
        figure.draw_without_rendering()
        drawn.append(figure)

    monkeypatch.setattr(plots, "_save", keep)
    return drawn


def test_each_env_gets_a_panel_with_a_legend_that_covers_no_curve(figures):
    cases = [("A", "per", 0), ("A", "per", 1), ("A", "ere", 0), ("B", "per", 0)]
    for number, (env, buffer, seed) in enumerate(cases):
        settings = Settings("dqn", env, buffer, seed=seed, out=str(number), env_kwargs={"x": [1]})
        folder = Run.create(settings)
        folder.write_settings(settings.with_defaults(has_images=env == "B"))
        folder.write_metrics([{"steps": n, "eval_return": n + 10 * number} for n in (1, 2)])
    assert relive("plot 0 1 2 3") == 0
    (figure,) = figures
    found = {
        (axes.get_title(), line.get_label()): line.get_ydata().tolist()
        for axes in figure.axes
        for line in axes.lines
    }
    assert found == {
        ("A", "DQN, buffer=per (2 runs)"): [6, 7],
        ("A", "DQN, buffer=ere (1 run)"): [21, 22],
        ("B", "DQN, buffer=per (1 run)"): [31, 32],
    }
    for box in (axes.get_legend().get_window_extent() for axes in figure.axes):
        assert not box.count_overlaps([axes.bbox for axes in figure.axes])
        assert box.y0 >= 0 and box.x1 <= figure.bbox.x1


def test_a_panel_is_an_env_as_it_was_made_and_a_label_has_each_difference(figures, capsys):
    cases = [{}, {"gamma": 0.9, "steps": 50}, {"buffer": "ReplayBuffer() (storage_factory)"}]
    cases += [{"env_kwargs": {"g": 1}}, {"env_kwargs": {"g": 1}, "wrappers": ["W"]}]
    for number, case in enumerate(cases):
        folder = Run.create(settings := Settings("dqn", "A", out=str(number), **case))
        folder.write_settings(settings.with_defaults(has_images=False))
        folder.write_metrics([{"steps": 1, "eval_return": 1, "loss": 2}])
    assert relive("plot 0 1 2 3 4") == 0
    panels = figures[0].axes
    assert [axes.get_title() for axes in panels] == ["A", "A\ng=1", "A\ng=1, W"]
    assert [" ".join(line.get_label().split()) for line in panels[0].lines] == [
        "DQN, buffer=per-ere, steps=100000, gamma=0.99 (1 run)",
        "DQN, buffer=per-ere, steps=50, gamma=0.9 (1 run)",
        "DQN, buffer=ReplayBuffer() (storage_factory), steps=100000, gamma=0.99 (1 run)",
    ]
    assert relive("plot 0 --metric los") == 2
    assert "it has steps, eval_return, loss" in capsys.readouterr().err


@pytest.mark.parametrize("largest", [0.0011, 0.008, 1e9])
def test_the_ticks_of_a_buffers_picture_do_not_collide(figures, largest):
    buffer = count_up(make(storages.PERBuffer), 30)
    buffer.update_priorities(buffer.item_ids(), np.geomspace(0.001, largest, 30))
    plots.plot_chances([buffer], "a.png")
    for axes in figures[0].axes:
        (low, high), labels = axes.get_xlim(), axes.get_xticklabels(which="both")
        shown = [x for x in labels if x.get_text() and low <= x.get_position()[0] <= high]
        boxes = [label.get_window_extent().padded(2) for label in shown]
        assert len(boxes) >= 2 and all(box.count_overlaps(boxes) == 1 for box in boxes)


def write_run(name, seed, curve, env="A", **settings):
    """`curve` is `{steps: return}`."""
    folder = Run.create(settings := Settings("dqn", env, seed=seed, out=name, **settings))
    folder.write_settings(settings.with_defaults(has_images=False))
    folder.write_metrics([{"steps": n, "eval_return": value} for n, value in curve.items()])
    return name


def table_of(runs, capsys, flags="--table"):
    """The cells of each printed row, by its label."""
    assert relive(f"plot {' '.join(runs)} {flags}") == 0
    rows = (re.split(r" *\| *", line)[1:-1] for line in capsys.readouterr().out.splitlines())
    return {row[0]: row[1:] for row in rows if row and row[0].startswith("DQN")}


@pytest.mark.usefixtures("figures")
def test_the_interval_is_that_of_a_paired_t_test(capsys):
    random = np.random.default_rng(0)
    uniform = random.normal(500, 300, (6, 1)) + random.normal(0, 20, (6, 3))
    per = uniform + random.normal(40, 20, (6, 3))
    runs = [
        write_run(f"{buffer}-{seed}", int(seed), dict(zip((10, 20, 30), x[seed])), buffer=buffer)
        for buffer, x in (("per", per), ("uniform", uniform))
        for seed in random.permutation(6)
    ]
    low, high = stats.ttest_rel(per.mean(1), uniform.mean(1)).confidence_interval()
    gain = f"{(per - uniform).mean():+.0f} ({low:+.0f} to {high:+.0f})"
    assert table_of(runs, capsys) == {
        f"DQN, buffer={name}": ["6", f"{x.mean():.0f}", f"{x[:, -1].mean():.0f}", cell]
        for name, x, cell in (("per", per, gain), ("uniform", uniform, "baseline"))
    }


@pytest.mark.usefixtures("figures")
def test_only_shared_seeds_and_steps_are_compared_and_a_repeated_seed_counts_once(capsys):
    runs = [write_run(f"u{seed}", seed, {1: 100, 2: 100}, buffer="uniform") for seed in range(3)]
    cases = [("per", 0, 110), ("per", 0, 130), ("per", 1, 120), ("per", 7, 900)]
    cases += [("ere", 2, 150), ("per-ere", 8, 150)]
    for number, (buffer, seed, value) in enumerate(cases):
        runs.append(write_run(str(number), seed, {1: value, 2: value, 3: 1e6}, buffer=buffer))
    assert [row[-1] for row in table_of(runs, capsys).values()] == [
        "baseline",
        "+20 (+20 to +20), from 2 seeds",
        "+50 (one seed)",
        "no seed in common",
    ]


@pytest.mark.usefixtures("figures")
def test_the_baseline_is_named_by_whole_words_of_its_label(capsys):
    runs = [write_run(x, 0, {1: n / 10}, buffer=x) for n, x in enumerate(("per-ere", "per"), 1)]
    assert table_of(runs, capsys)["DQN, buffer=per"][-1] == "+0.100 (one seed)"
    table = table_of(runs, capsys, "--baseline buffer=per")
    assert [row[-1] for row in table.values()] == ["-0.100 (one seed)", "baseline"]
    assert table_of(runs, capsys, "") == {}
    assert relive("plot per per-ere --baseline buffer=ere") == 2
    assert "these: DQN, buffer=per; DQN, buffer=per-ere" in capsys.readouterr().err


@pytest.mark.usefixtures("figures")
def test_a_baseline_that_fits_several_lines_is_refused(capsys):
    runs = [write_run(f"u{n}", 0, {1: n}, buffer="uniform", hidden=(n, n)) for n in (1, 2)]
    assert relive(f"plot u1 u2 {write_run('per', 0, {1: 0}, buffer='per')} --table") == 2
    assert "2 lines have buffer=uniform" in capsys.readouterr().err
    table = table_of(runs, capsys, "--baseline hidden=(2,2)")
    assert [row[-1] for row in table.values()] == ["-1.00 (one seed)", "baseline"]


@pytest.mark.usefixtures("figures")
def test_a_score_does_not_depend_on_a_run_that_was_evaluated_more_often(capsys):
    runs = [
        write_run(x, 0, {10: -500, 20: -100 + n}, buffer=x) for x, n in (("ere", 0), ("per", 0.5))
    ]
    alone = table_of(runs, capsys)
    assert alone["DQN, buffer=per"] == ["1", "-300", "-100", "+0.25 (one seed)"]
    runs.append(write_run("other", 0, {5: 0, 12: 0, 13: 0, 20: 0}, buffer="per-ere"))
    assert all(table_of(runs, capsys)[label] == row for label, row in alone.items())
    assert relive(f"plot ere {write_run('short', 0, {5: 0})} --table") == 2
    assert "per-ere ends at step 5, before one of DQN, buffer=ere" in capsys.readouterr().err


@pytest.mark.usefixtures("figures")
@pytest.mark.parametrize(
    "steps", [(501, 1002, 1500, 2001), (1000, 2000), range(100, 2001, 100), range(700, 7001, 700)]
)
def test_runs_that_learn_alike_show_no_gain_whenever_they_are_evaluated(steps, capsys):
    write_run("uniform", 0, {step: step for step in (500, 1000, 1500, 2000)}, buffer="uniform")
    write_run("per", 0, {step: step for step in steps}, buffer="per")
    uniform, per = table_of(["uniform", "per"], capsys).values()
    assert uniform[1:3] == per[1:3]
    assert per[2:] == ["2,000", "+0 (one seed)"]
