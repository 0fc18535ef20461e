"""The `relive` command."""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Positional

from algos import plots, training
from algos.runs import Run
from algos.settings import Settings
from storages import inspection


def train(settings: Annotated[Settings, tyro.conf.arg(name="")]) -> None:
    """Train SAC or DQN on a gymnasium env."""
    result = training.train(settings)
    print(
        f"return {result['eval_return']:.1f} after {result['steps']:,} steps "
        f"and {result['seconds']:.0f} s; the run is in {result['run']}"
    )


def evaluate(
    run: Positional[Path],
    episodes: int = 20,
    seed: int = 0,
    device: str = "cpu",
    render: bool = False,
) -> None:
    """Play the policy that a run saved.

    Args:
        run: The run's folder.
        episodes: How many episodes to play.
        seed: Seeds the first episode.
        device: Where the policy runs.
        render: Show the env in a window.
    """
    returns = training.evaluate(run, episodes, seed, device, render)
    mean, deviation = statistics.fmean(returns), statistics.pstdev(returns)
    print(f"mean return {mean:.1f} (standard deviation {deviation:.1f}) over {episodes} episodes")


def plot(
    runs: Positional[list[Path]], out: Path = Path("comparison.png"), metric: str = "eval_return"
) -> None:
    """Compare learning curves. Runs that differ only in their seed share a line.

    Args:
        runs: The runs' folders.
        out: The picture to write.
        metric: The column of metrics.csv to draw.
    """
    if not runs:
        raise ValueError("give the folder of at least one run")
    plots.plot_runs(runs, out, metric)
    print(f"wrote {out}")


def inspect(path: Positional[Path], plot: Path | None = None) -> None:
    """Check a saved buffer, and print its settings, fields, fill and memory.

    Args:
        path: The file that `save` wrote, an EpisodeBuffer's folder, or a run's folder.
        plot: Draw the priorities, and each age's chance of being drawn, in this picture.
    """
    run = Run(path)
    buffers = []
    for file in run.buffer_files() if run.exists else [path]:
        summary = inspection.summarize(file)
        print(f"{file}\n{summary}" if run.exists else summary)
        buffers.append(summary.buffer)
    if plot:
        plots.plot_chances(buffers, plot)
        print(f"wrote {plot}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand. What a user can put right is said in one line, with no traceback."""
    commands: Any = {"train": train, "eval": evaluate, "plot": plot, "inspect": inspect}
    try:
        tyro.extras.subcommand_cli_from_dict(commands, prog="relive", args=arguments)
    except (ValueError, OSError, MemoryError) as error:
        print("relive:", *str(error).split(), file=sys.stderr)
        return 2
    except training.Interrupted as stop:
        print("relive:", stop, file=sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 130
    return 0
