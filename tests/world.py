"""Made-up envs whose rows go to a buffer and to its twin."""

import numpy as np
import optree

from tests.twin import Step


def stack(trees):
    return optree.tree_map(lambda *leaves: np.array(leaves), *trees)


class World:
    """Observations are a stack of `frames` random frames beside a vector.

    With `has_goals` they also have two goals, of which the achieved one is a stack too.
    """

    def __init__(
        self, rng, num_proc, autoreset, frames, end_rate, gap_rate=0.0, drop_rate=0.0,
        has_goals=False, reward_shape=None,
    ):  # fmt: skip
        self.has_goals, self.reward_shape = has_goals, reward_shape
        self.rng, self.num_proc, self.autoreset, self.frames = rng, num_proc, autoreset, frames
        self.end_rate, self.gap_rate, self.drop_rate = end_rate, gap_rate, drop_rate
        self.next_id, self.is_out_of_step = 0, False
        self.obs, self.resetting = [None] * num_proc, [False] * num_proc
        self.reset()

    def reset(self, envs=None):
        for env in range(self.num_proc) if envs is None else envs:
            self.obs[env], self.resetting[env] = self._first_obs(), False

    def _first_obs(self):
        pixels = self.rng.integers(1, 255, (2 * self.frames, 3), np.uint8)
        obs = {"pixels": pixels, "vector": self.rng.random(2, np.float32)}
        if self.has_goals:
            obs["achieved_goal"], obs["desired_goal"] = self.rng.random((2, self.frames), "f4")
        return obs

    def _after(self, obs):
        fresh = self._first_obs()
        if self.has_goals:
            fresh["achieved_goal"][:-1] = obs["achieved_goal"][1:]
        return fresh | {"pixels": np.concatenate([obs["pixels"][2:], fresh["pixels"][:2]])}

    def row(self, envs=None, may_gap=lambda env: True, recorded=False):
        """The keyword arguments of `add`, and the steps and gaps for the twin.

        A recorded row has true final observations, and holes at random.
        """
        envs = range(self.num_proc) if envs is None else envs
        autoreset = "disabled" if recorded else self.autoreset
        rng, cells, steps, gaps = self.rng, [], [], []
        final_obs = np.full(len(envs), None, object)
        for column, env in enumerate(envs):
            gaps.append(rng.random() < self.gap_rate and may_gap(env))
            obs = self._first_obs() if gaps[-1] else self.obs[env]
            terminated, truncated, terminal = rng.random(3) < self.end_rate / 2
            step = Step(
                self.next_id + sorted(envs).index(env), obs, rng.integers(1, 9), self._after(obs),
                rng.integers(9, size=self.reward_shape) / 2,
                terminated, truncated, terminal, (rng.random(2, np.float32), rng.integers(99)),
                {"note": np.int16(rng.integers(1, 99))},
            )  # fmt: skip
            cell, ended = dict(vars(step)), terminated or truncated
            if recorded and rng.random() < 0.2:
                step, ended = None, False
            elif (
                self.resetting[env] and not gaps[-1] and not recorded
            ):  # after a reset, no reset row comes
                cell |= {"terminated": False, "truncated": False, "next_obs": self._first_obs()}
                step, ended = None, False
            self.resetting[env] = ended and self.autoreset == "next_step"
            self.obs[env] = cell["next_obs"]
            if ended and self.autoreset != "next_step":
                self.obs[env] = self._first_obs()
            if ended and autoreset == "same_step":
                cell["next_obs"] = self.obs[env]
                if not terminated and rng.random() < self.drop_rate:
                    step = None
                else:
                    final_obs[column] = step.next_obs
            del cell["id"]
            cells.append(cell)
            steps.append(step)
        self.next_id += len(envs)
        return stack(cells) | {"info": {"final_obs": final_obs}}, steps, gaps

    def feed(self, buffer, twin=None, rows=None, envs=None, recorded=False, rated=False):
        """`add` one row, or `extend` by several, of all envs or of some, perhaps with errors."""
        made, self.is_out_of_step = [], self.is_out_of_step or envs is not None
        may_forget = twin and (self.is_out_of_step or twin.cleared_at)
        may_gap = twin.can_see_a_gap if may_forget else lambda env: True
        for _ in range(rows or 1):
            made.append(self.row(envs, may_gap, recorded))
            if twin:
                twin.add(*made[-1][1:], envs)
        options = {} if envs is None else {"env_ids": envs}
        if recorded:
            options["valid"] = [[step is not None for step in steps] for _, steps, _ in made]
        if rated:
            errors = self.rng.normal(0, 3, (len(made), len(made[0][1])))
            ids = [step and step.id for _, steps, _ in made for step in steps]
            twin.update(ids, errors.ravel(), 1e-6)
            options["errors"] = errors if rows else errors[0]
        if rows is None:
            buffer.add(**made[0][0], **options)
        else:
            infos = [arguments.pop("info") for arguments, _, _ in made]
            buffer.extend(**stack([arguments for arguments, _, _ in made]), info=infos, **options)
