"""The folder of a run: its settings, metrics, checkpoint, policy and result."""

import csv
import dataclasses
import io
import json
import pickle
import re
import secrets
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import storages
from algos.settings import Settings
from storages.checkpoint import FilePath, check_version, replacing

METRICS = (
    *("steps", "updates", "seconds", "train_return", "eval_return", "loss"),
    *("beta", "eta", "ck", "reward_gradient"),
)
_VERSION = 1


class Run:
    """Reads and writes one run's files. Each is replaced atomically."""

    def __init__(self, folder: FilePath) -> None:
        self.folder = Path(folder).expanduser()
        self._checkpoint = self.folder / "checkpoint"
        self.shards_folder = self._checkpoint / "shards"  # where a sharded buffer saves itself

    @classmethod
    def create(cls, settings: Settings) -> "Run":
        """A new or empty folder, so that no earlier run is overwritten."""
        if settings.out is None:
            name = re.sub(r"[^\w.-]", "_", f"{settings.algorithm}-{settings.env}")
            Path("runs").mkdir(exist_ok=True)
            prefix = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-"
            return cls(Path("runs", Path(tempfile.mkdtemp(prefix=prefix, dir="runs")).name))
        run = cls(settings.out)
        run.folder.mkdir(parents=True, exist_ok=True)
        if any(run.folder.iterdir()):
            raise FileExistsError(
                f"{run.folder} is not empty: choose another --out, or --resume it"
            )
        return run

    def write_json(self, name: str, values: Mapping[str, Any]) -> None:
        """Write `<name>.json`."""
        with replacing(self.folder / f"{name}.json") as file:
            file.write(json.dumps(values, indent=2).encode() + b"\n")

    def write_settings(self, settings: Settings) -> None:
        """Write `settings.json`."""
        self.write_json("settings", dataclasses.asdict(settings) | {"resume": False})

    def read_settings(self) -> Settings:
        """The run's settings, as they were written."""
        path = self.folder / "settings.json"
        if not path.is_file():
            raise FileNotFoundError(f"{self.folder} is not a run: it has no settings.json")
        try:
            return Settings(**json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a run's settings: {error}") from None

    def write_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Replace `metrics.csv`."""
        with replacing(self.folder / "metrics.csv") as file:
            file.write((",".join(METRICS) + "\n" + _as_csv(rows)).encode())

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        """Add a row to `metrics.csv`."""
        with (self.folder / "metrics.csv").open("ab") as file:
            file.write(_as_csv([row]).encode())

    def read_metrics(self) -> list[dict[str, float]]:
        """The rows of `metrics.csv`, without their empty cells."""
        path = self.folder / "metrics.csv"
        with path.open(newline="", encoding="utf-8-sig") as file:
            try:
                rows = csv.DictReader(file)
                if "steps" not in (rows.fieldnames or ()):
                    raise ValueError("its first line must name a steps column, among commas")
                found = [{key: float(cell) for key, cell in row.items() if cell} for row in rows]
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path} is not a table of metrics: {error}") from None
        return [row for row in found if "steps" in row]

    def write_policy(self, weights: Mapping[str, Any]) -> None:
        """Write the actor's weights to `policy.pt`."""
        with replacing(self.folder / "policy.pt") as file:
            torch.save(weights, file)

    @property
    def has_policy(self) -> bool:
        """Whether the run has saved a policy, which it does only after a checkpoint."""
        return (self.folder / "policy.pt").exists()

    def read_policy(self) -> dict[str, Any]:
        """The actor's weights."""
        return _load(self.folder / "policy.pt")

    def write_checkpoint(self, buffer: Any, learner: Mapping[str, Any]) -> None:
        """Save the buffer under a new name, then the learner's state, which names it.

        Replacing that one file switches both at once, wherever the process is killed.
        """
        name = f"buffer-{secrets.token_hex(4)}.relive"
        if buffer is not None:
            buffer.save(self._checkpoint / name)
        with replacing(self._checkpoint / "learner.pt") as file:
            torch.save({**learner, "version": _VERSION, "buffer": name}, file)
        self._remove_buffers(but=name)

    @property
    def has_checkpoint(self) -> bool:
        """Whether the run got as far as its first checkpoint."""
        return (self._checkpoint / "learner.pt").exists()

    def read_checkpoint(self) -> dict[str, Any] | None:
        """The learner's last state, or None if the run ended before its first checkpoint."""
        path = self._checkpoint / "learner.pt"
        learner = _load(path) if self.has_checkpoint else None
        if learner:
            check_version(path, learner["version"], _VERSION)
        self._remove_buffers(but=learner and learner["buffer"])
        return learner

    def read_buffer(self, learner: Mapping[str, Any], settings: Any) -> Any:
        """The buffer of the same moment as `learner`."""
        path = self._checkpoint / learner["buffer"]
        return storages.load(path, settings.device, settings.storage_device, settings.scratch_dir)

    def _remove_buffers(self, but: Any) -> None:
        for path in self._checkpoint.glob("*buffer-????????.relive*"):
            if path.name != but:
                path.unlink()


def _as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    with io.StringIO() as text:
        csv.DictWriter(text, METRICS, extrasaction="ignore", lineterminator="\n").writerows(rows)
        return text.getvalue()


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, LookupError, pickle.UnpicklingError):
            raise ValueError(f"{path} is truncated or corrupt") from None
