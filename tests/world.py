"""Made-up envs whose rows go to a buffer and to its twin."""

import numpy as np
import optree

from tests.twin import Step


def stack(trees):
    return optree.tree_map(lambda *leaves: np.stack(leaves), *trees)


class World:
    """Observations are a stack of `frames` random frames beside a vector."""

    def __init__(self, rng, num_proc, autoreset, frames, end_rate, gap_rate=0.0, drop_rate=0.0):
        self.rng, self.num_proc, self.autoreset, self.frames = rng, num_proc, autoreset, frames
        self.end_rate, self.gap_rate, self.drop_rate = end_rate, gap_rate, drop_rate
        self.next_id = 0
        self.reset()

    def reset(self):
        self.obs = [self._first_obs() for _ in range(self.num_proc)]
        self.resetting = [False] * self.num_proc

    def _first_obs(self):
        pixels = self.rng.integers(1, 255, (2 * self.frames, 3), np.uint8)
        return {"pixels": pixels, "vector": self.rng.random(2, np.float32)}

    def _after(self, obs):
        fresh = self._first_obs()
        return fresh | {"pixels": np.concatenate([obs["pixels"][2:], fresh["pixels"][:2]])}

    def row(self):
        """The keyword arguments of `add`, and the steps and gaps for the twin."""
        rng, cells, steps, gaps = self.rng, [], [], []
        final_obs = np.full(self.num_proc, None, object)
        for env in range(self.num_proc):
            gaps.append(rng.random() < self.gap_rate)
            obs = self._first_obs() if gaps[-1] else self.obs[env]
            terminated, truncated, terminal = rng.random(3) < self.end_rate / 2
            step = Step(
                self.next_id + env, obs, rng.integers(1, 9), self._after(obs), rng.integers(9) / 2,
                terminated, truncated, terminal, (rng.random(2, np.float32), rng.integers(99)),
                {"note": np.int16(rng.integers(1, 99))},
            )  # fmt: skip
            cell, ended = dict(vars(step)), terminated or truncated
            if self.resetting[env]:
                cell |= {"terminated": False, "truncated": False, "next_obs": self._first_obs()}
                step, ended = None, False
            self.resetting[env] = ended and self.autoreset == "next_step"
            self.obs[env] = cell["next_obs"]
            if ended and self.autoreset != "next_step":
                self.obs[env] = self._first_obs()
            if ended and self.autoreset == "same_step":
                cell["next_obs"] = self.obs[env]
                if not terminated and rng.random() < self.drop_rate:
                    step = None
                else:
                    final_obs[env] = step.next_obs
            del cell["id"]
            cells.append(cell)
            steps.append(step)
        self.next_id += self.num_proc
        return stack(cells) | {"info": {"final_obs": final_obs}}, steps, gaps

    def feed(self, buffer, twin=None, rows=None):
        """`add` one row, or `extend` by several."""
        made = [self.row() for _ in range(rows or 1)]
        if rows is None:
            buffer.add(**made[0][0])
        else:
            infos = [arguments.pop("info") for arguments, _, _ in made]
            buffer.extend(**stack([arguments for arguments, _, _ in made]), info=infos)
        for _, steps, gaps in made if twin else []:
            twin.add(steps, gaps)
