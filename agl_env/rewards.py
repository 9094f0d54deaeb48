"""Reward terms. Each maps a batch of transitions to rewards; terms are summed and logged apart.

A term is any callable `term(transition) -> [N]`, written in operations that NumPy and torch share.
It may also have `needs_error = True`, a JSON `state` dict that checkpoints keep, and a `logged`
dict of arrays whose means go to TensorBoard. In training, a term may be a torch module with an
`optimizer` attribute and an `update(transitions)` method; checkpoints keep both. A term that reads
the history states sets `needs_history = True`, so that an environment can refuse it.

A coefficient of a built-in term may be an array [N], which gives each episode its own value.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from agl_env import plugins
from agl_env.core.grid import STOP_ACTION, Grid
from agl_env.core.simulator import State
from agl_env.errors import AGLError, build_name_error
from agl_env.utils.arguments import get_signature
from agl_env.utils.arrays import Array, get_namespace, match_array_backend

GATES: dict[str, Callable[[Array], Array]] = {
    "linear": lambda rho: rho,
    "constant": lambda rho: rho * 0,
    "sine": lambda rho: get_namespace(rho).sin(math.pi * rho / 2),
    "power": lambda rho: rho**2,
    "ungated": lambda rho: rho * 0 + 1,
}
MOMENT_KEYS = ("count", "sum", "squares")  # stored in checkpoints


class Transition(NamedTuple):
    """One move of N episodes.

    Attributes:
        grid: The geometry tables.
        before: The state before the move.
        action: int64 [N].
        after: The state after the move.
        error: [N], the error e of the predicted next feature. Only a learner provides it.
        observation: The observations [N, ...] before the move, by key.
        next_observation: Those after the move, also for an episode that it terminates.
        history: [N, W], the policy's input before the move. Only a learner provides it.
        next_history: [N, W], that after the move.
    """

    grid: Grid
    before: State
    action: Array
    after: State
    error: Array = None
    observation: Any = None
    next_observation: Any = None
    history: Array = None
    next_history: Array = None

    @property
    def success(self) -> Array:
        """bool [N]: the move entered the goal or, with the stop action, declared it."""
        return self.grid.is_success(self.action, self.after.distance)


class RewardTerm(Protocol):
    """Maps a transition to rewards [N]."""

    def __call__(self, transition: Transition, /) -> Array: ...


class Sparse:
    """1 on success, else 0."""

    def __call__(self, transition: Transition) -> Array:
        return 1.0 * transition.success


@dataclass
class Progress:
    """+2 on success, +1 for a new minimum distance, else -1.

    A wrong declaration also gets -1 for each step that it forfeits. Otherwise it would be the
    cheapest way to stop collecting -1.

    Attributes:
        test: "reference" is the published code's test: the squared Euclidean distance against a
            minimum kept in Manhattan steps, and -1 for any revisit.
    """

    test: Literal["manhattan", "reference"] = "manhattan"

    def __call__(self, transition: Transition) -> Array:
        grid, before, after = transition.grid, transition.before, transition.after
        if self.test == "manhattan":
            is_closer = after.distance < before.least
        else:
            row_offset = grid.row[after.cell] - grid.row[after.goal]
            column_offset = grid.column[after.cell] - grid.column[after.goal]
            is_revisit = (before.visited & grid.only[after.cell]).any(-1)
            is_closer = (row_offset**2 + column_offset**2 < before.least) & ~is_revisit
        if not grid.stop_action:
            return 2.0 * is_closer - 1.0 + (after.distance == 0)
        is_wrong = (transition.action == STOP_ACTION) & (after.distance > 0)
        return 2.0 * is_closer - 1.0 + 3.0 * transition.success - is_wrong * (before.left - 1)


@dataclass
class PBRS:
    """Potential-based shaping: beta * (gamma * Phi(p') - Phi(p)), Phi(p) = -d(p, g) / (2 (K - 1)).

    Attributes:
        beta: The weight.
        gamma: The learner's discount.
        keep_at_timeout: Keep Phi when the budget runs out, as the published code does. By default
            Phi is 0 after termination, which leaves the optimal policy unchanged.
    """

    beta: Array = 0.10
    gamma: Array = 0.93
    keep_at_timeout: bool = False

    def __call__(self, transition: Transition) -> Array:
        grid, before, after = transition.grid, transition.before, transition.after
        phi, next_phi = -before.distance / grid.diameter, -after.distance / grid.diameter
        if not self.keep_at_timeout:
            next_phi = next_phi * (after.left > 0)
        return self.beta * (self.gamma * next_phi - phi)


@dataclass
class Curiosity:
    """lambda * psi(e): the prediction error of the next feature, gated by the remaining distance.

    Attributes:
        gate: A name in `GATES`, or a mask [N] for each name.
        lambda_min: The minimum of the gate lambda.
        gate_at: Whether the distance is measured before or after the move.
        psi: Scale e by running statistics, or as 5e - 4.25 like the published code.
        offset: Added to psi. A positive offset rewards every step that does not terminate.
        weight: Multiplies the term.
        trial_count: The number of equal blocks of episodes that keep separate statistics.
    """

    gate: str | Mapping[str, Array] = "linear"
    lambda_min: Array = 0.405
    gate_at: Literal["before", "after"] = "before"
    psi: Literal["running", "reference"] = "running"
    offset: Array = 0.0
    weight: Array = 1.0
    trial_count: int = 1

    needs_error = True

    def __post_init__(self) -> None:
        if isinstance(self.gate, str) and self.gate not in GATES:
            raise build_name_error("gate", self.gate, GATES)
        self.moments: Array = np.zeros((self.trial_count, len(MOMENT_KEYS)))
        self.logged: dict[str, Array] = {}

    def __call__(self, transition: Transition) -> Array:
        grid, e = transition.grid, transition.error
        state = transition.before if self.gate_at == "before" else transition.after
        rho = (state.distance / grid.distance[state.start, state.goal].clip(1)).clip(0, 1)
        if isinstance(self.gate, str):
            f = GATES[self.gate](rho)
        else:
            f = sum(mask * GATES[name](rho) for name, mask in self.gate.items())
        gate = self.lambda_min + (1 - self.lambda_min) * f
        psi = self.offset + (self._standardise_error(e) if self.psi == "running" else 5 * e - 4.25)
        self.logged = {"gate": gate, "error": e, "psi": psi}
        return self.weight * gate * psi

    def _standardise_error(self, e: Array) -> Array:
        xp = get_namespace(e)
        x = xp.asarray(e, dtype=xp.float64).reshape(self.trial_count, -1)
        self.moments = match_array_backend(self.moments, e)
        self.moments += xp.stack([xp.ones_like(x), x, x * x], 1).sum(2)
        means = self.moments / self.moments[:, :1]
        mean, variance = means[:, 1:2], means[:, 2:] - means[:, 1:2] ** 2
        z = (x - mean) / variance.clip(1e-12) ** 0.5
        return xp.asarray(0.5 * z.clip(-1, 1), dtype=e.dtype).reshape(e.shape)

    def get_trial_state(self, trial: int) -> dict[str, float]:
        """Return one trial's running statistics, for its checkpoint."""
        return dict(zip(MOMENT_KEYS, self.moments[trial].tolist(), strict=True))

    def load_trial_state(self, trial: int, state: Mapping[str, float]) -> None:
        values = np.array([state[key] for key in MOMENT_KEYS], np.float64)
        self.moments[trial] = match_array_backend(values, self.moments)


def get_plugin_name(spec: Any) -> str:
    """Return the name under which a plugin takes its options, and a term is logged."""
    if isinstance(spec, str):
        return spec.rpartition(":")[2].lower()
    return getattr(spec, "__name__", type(spec).__name__).lower()


def _split_spec(spec: Any) -> Sequence[Any]:
    if isinstance(spec, str):
        return spec.split("+")
    return spec if isinstance(spec, Sequence) else [spec]


def _check_value(name: str, value: Any, reference: Array) -> None:
    """Check that `value` has the shape and the array library of `reference`."""
    xp, shape = get_namespace(reference), tuple(getattr(value, "shape", ()))
    is_valid_type = isinstance(value, np.ndarray | np.generic | Real if xp is np else xp.Tensor)
    if not is_valid_type or shape != tuple(reference.shape):
        expected = f"{'an array' if xp is np else 'a tensor'} of shape {tuple(reference.shape)}"
        raise AGLError(
            f"reward term {name} must return {expected if reference.ndim else 'a number'}, "
            f"got a {type(value).__name__} of shape {shape}"
        )


class Reward:
    """A sum of reward terms.

    Args:
        spec: One term, a list of terms, or names joined by "+". A term is an object, a name or
            "module:attribute".
        options: The constructor arguments of each term, by its name.

    Raises:
        AGLError: If there is no term, or one cannot be built.
    """

    def __init__(self, spec: Any, options: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.terms: dict[str, RewardTerm] = {}
        for item in _split_spec(spec):
            name = get_plugin_name(item)
            term = plugins.build_plugin("reward", item, **(options or {}).get(name, {}))
            if not callable(term):
                raise AGLError(f"reward term {name} must be callable, got {type(term).__name__}")
            self.terms[name if name not in self.terms else f"{name}_{len(self.terms)}"] = term
        if not self.terms:
            raise AGLError("the reward has no terms; give at least one, such as progress")
        # This module's terms read no observation, and their values need no check.
        self.has_user_terms = any(type(term).__module__ != __name__ for term in self.terms.values())

    @property
    def needs_error(self) -> bool:
        """Whether a term reads `Transition.error`."""
        return any(getattr(term, "needs_error", False) for term in self.terms.values())

    def get_state(self, trial: int = 0) -> dict[str, dict[str, Any]]:
        """Return the JSON state of each term that has one, for the checkpoint of `trial`."""
        states = {}
        for name, term in self.terms.items():
            if isinstance(term, Curiosity):
                states[name] = term.get_trial_state(trial)
            elif hasattr(term, "state"):
                states[name] = deepcopy(term.state)
        return states

    def load_state(self, states: Mapping[str, Mapping[str, Any]], trial: int = 0) -> None:
        """Restore the result of `get_state`."""
        for name in self.terms.keys() & states.keys():
            if isinstance(term := self.terms[name], Curiosity):
                term.load_trial_state(trial, states[name])
            elif hasattr(term, "state"):
                term.state.update(states[name])

    def __call__(self, transition: Transition) -> dict[str, Array]:
        """Return the value [N] of each term, by name.

        Raises:
            AGLError: A term returns another shape, or a value of another array library.
        """
        values = {name: term(transition) for name, term in self.terms.items()}
        if self.has_user_terms:
            for name, value in values.items():
                _check_value(name, value, transition.before.cell)
        return values


def build_environment_reward(spec: Any) -> Reward:
    """Build the reward of a Gymnasium environment, which has no learner.

    Raises:
        AGLError: A term cannot be built, or needs a learner.
    """

    def check_term(name: str, term: Any) -> None:
        takes_sizes = isinstance(term, type) and "sizes" in get_signature(term).parameters
        needs = {
            "a learner's prediction error": getattr(term, "needs_error", False),
            "a learner's history state": getattr(term, "needs_history", False),
            "a learner that updates it": hasattr(term, "update") and hasattr(term, "optimizer"),
            "a learner's observation sizes": takes_sizes,
        }
        for need in filter(needs.get, needs):
            raise AGLError(
                f"reward term {name} needs {need}, which an environment lacks; "
                "train with `agl run`, or remove that term from reward="
            )

    for item in _split_spec(spec):  # classes first: one that takes `sizes` cannot be built here
        term = plugins.resolve_plugin("reward", item)[0] if isinstance(item, str) else item
        check_term(get_plugin_name(item), term)
    reward = Reward(spec)
    for name, term in reward.terms.items():
        check_term(name, term)
    return reward
