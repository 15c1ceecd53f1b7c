"""One walk through the tree of hypotheses, depth first, a vector of prefixes at a time.

Each prefix carries the Gaussian of the parts after it, conditioned on its own. Its children are
the next part's choices. Those that are kept fill as many vectors as they need, so time follows
the size of the tree, and memory only its depth.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cmodel_jax.inference.candidates import take
from cmodel_jax.inference.frames import Frame
from cmodel_jax.inference.lookahead import Normal, weigh
from cmodel_jax.inference.potentials import LOG_PADDING
from cmodel_jax.inference.scenewise import Problem, Weights
from cmodel_jax.inference.thinning import Listing, select
from cmodel_jax.inference.xla import log_sum_exp, stage

_HOPELESS = 8  # budgets, by a rough forecast
OVERFLOW = -LOG_PADDING  # the mass that a walk dropped, if it gave up


class Policy(NamedTuple):
    """Which children a walk keeps: all whose bound reaches `floor`, or a weighted sample."""

    sampling: Bool[Array, ""] | None  # None if every walk is a sample, which compiles to less
    floor: Float[Array, ""]
    budget: Float[Array, ""]  # of vectors
    uniforms: Float[Array, "F"]
    bounds: Float[Array, "F"]
    guesses: Float[Array, "F F*C"]


class State(NamedTuple):
    """What the sum is differentiable in, for each prefix."""

    log_weight: Float[Array, "lanes"]
    mean: Float[Array, "M lanes"]
    cov: Float[Array, "M M P"]  # one for each pattern while there are few, then one for each lane


class Prefixes(NamedTuple):
    state: State
    boost: Float[Array, "lanes"]  # minus the log probability of having been sampled
    anchor: Int[Array, "lanes"]  # the first present part and its choice, as one number, or -1
    pattern: Int[Array, "lanes"]  # as a number, which is only read while it fits
    taken: dict[int, Int[Array, "k lanes"]]  # the points of each type that later parts have too


class Best(NamedTuple):
    log_weight: Float[Array, ""]
    lane: Int[Array, ""]
    choices: Int[Array, "later"]


class Found(NamedTuple):
    """Log sums over the hypotheses below some prefixes."""

    total: Float[Array, ""]  # boosted, so that it is unbiased
    lower: Float[Array, ""]  # of those visited
    dropped: Float[Array, ""]  # a bound on the others
    spent: Float[Array, ""]  # vectors
    gradient: Any  # of `total`, if wanted
    best: Best | None


def merge(a: Found, b: Found) -> Found:
    share = jax.nn.sigmoid(b.total - a.total)
    best = a.best and b.best and choose(b.best.log_weight > a.best.log_weight, b.best, a.best)
    return Found(
        jnp.logaddexp(a.total, b.total),
        jnp.logaddexp(a.lower, b.lower),
        jnp.logaddexp(a.dropped, b.dropped),
        a.spent + b.spent,
        jax.tree.map(lambda x, y: x * (1 - share) + y * share, a.gradient, b.gradient),
        best,
    )


def choose(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


class Walk(NamedTuple):
    problem: Problem
    lanes: int
    gradient: bool
    best: bool

    def __call__(self, policy: Policy) -> Found:
        """Its gradient is a `Weights`."""
        _, _, mean, cov = self.problem.weights
        zero, index = jnp.zeros(1, mean.dtype), jnp.zeros(1, jnp.int32)
        state = State(zero, mean.reshape(-1, 1), cov[..., None])
        root = Prefixes(state, zero, index - 1, index, {})
        found = self._descend(0, root, policy, 1 / jnp.maximum(policy.budget, 1))
        if not self.gradient:
            return found
        state, terms, patterns = found.gradient
        slopes = Weights(terms, patterns, state.mean.reshape(mean.shape), state.cov[..., 0])
        return found._replace(gradient=slopes)

    def nothing(self) -> Found:
        """What a walk that visits no hypothesis finds."""
        return self._nothing(0, self.problem.weights)

    def _nothing(self, part: int, differentiable: Any) -> Found:
        low = jnp.full((), LOG_PADDING, self.problem.x.dtype)
        choices = jnp.zeros(len(self.problem.x) - part, jnp.int32)
        gradient = jax.tree.map(jnp.zeros_like, differentiable) if self.gradient else None
        return Found(
            low, low, low, low * 0, gradient, Best(low, choices[0], choices) if self.best else None
        )

    def _descend(self, part: int, prefixes: Prefixes, policy: Policy, fan: Array) -> Found:
        """`fan` is the share of the budget that this level takes, if its vectors are alike."""
        terms, patterns, _, _ = self.problem.weights
        if part == len(terms) - 1:
            return self._finish(prefixes)
        children = self._children(part, prefixes, terms[part])
        listing, boost, dropped = self._keep(part, prefixes, children, policy)

        def visit(first: Any, size: Array, policy: Policy, fan: Array) -> Found:
            rank = first + jnp.arange(self.lanes, dtype=jnp.int32)
            real = rank < jnp.minimum(first + size, listing.length)
            choice, lane = listing.find(jnp.where(real, rank, 0))
            extend = functools.partial(self._extend, part, prefixes, choice, lane, real)
            if self.gradient:
                state, pull_back = jax.vjp(extend, prefixes.state, terms[part])
            else:
                state = extend(prefixes.state, terms[part])
            longer = self._label(part, prefixes, choice, lane, state, boost)
            below = self._descend(part + 1, longer, policy, fan)
            if self.gradient:
                slopes, own = pull_back(below.gradient[0])
                rows = jnp.concatenate([own[None], below.gradient[1]])
                below = below._replace(gradient=(slopes, rows, below.gradient[2]))
            if best := below.best:
                choices = jnp.append(choice[best.lane], best.choices)
                below = below._replace(best=Best(best.log_weight, lane[best.lane], choices))
            return below

        if policy.sampling is None:  # a sample fits in one vector
            below = visit(0, listing.length, policy, fan)
            return below._replace(dropped=jnp.logaddexp(dropped, below.dropped))

        vectors = -(-listing.length // self.lanes)
        gave_up = ~policy.sampling & ((policy.budget <= 0) | (fan > _HOPELESS))

        def visit_next(carry: tuple[Array, Found]) -> tuple[Array, Found]:
            i, found = carry
            size = -(-listing.length // vectors)
            left = policy._replace(budget=policy.budget - found.spent)
            return i + 1, merge(found, visit(i * size, size, left, fan * vectors))

        start = self._nothing(part, (prefixes.state, terms[part:], patterns))
        start = start._replace(dropped=jnp.where(gave_up, OVERFLOW, dropped), spent=start.spent + 1)
        return lax.while_loop(
            lambda carry: (carry[0] < vectors) & (carry[1].dropped < OVERFLOW),
            visit_next,
            (jnp.int32(0), start),
        )[1]

    def _shares_cov(self, part: int) -> bool:
        """Whether the prefixes before this part have a covariance for each pattern."""
        return 2**part <= self.lanes

    def _next_part(self, cov: Array, empty: Array) -> Normal:
        """The next part's Gaussian, which is not used if its point is free to be anywhere."""
        dims = self.problem.x.shape[1]
        free = empty & self.problem.relative
        return Normal.of(jnp.where(free, jnp.eye(dims)[..., None], cov[:dims, :dims]))

    def _frame(self, anchor: Array) -> Frame | None:
        if not self.problem.posed:
            return None
        x = self.problem.x.swapaxes(0, 1)
        return Frame.of(_lanes(x.reshape(len(x), -1), anchor.clip(0)))

    def _children(self, part: int, prefixes: Prefixes, terms: Array) -> Float[Array, "C lanes"]:
        """The log weight of each prefix with each choice."""
        dims, (log_weight, mean, cov) = self.problem.x.shape[1], prefixes.state
        cov, empty = cov[:dims, :dims], prefixes.anchor < 0
        normal = self._next_part(
            _lanes(cov, prefixes.pattern) if self._shares_cov(part) else cov, empty
        )
        frame, free = self._frame(prefixes.anchor), empty & self.problem.relative
        normal = jax.tree.map(lambda a: jnp.where(free, 0, a), normal.within(frame))

        x, point = self.problem.x[part], self.problem.point[part]
        taken = prefixes.taken.get(self.problem.part_types[part])
        return weigh(normal, x, mean, terms, log_weight, point, taken, frame)

    def _keep(self, part: int, prefixes: Prefixes, children: Array, policy: Policy) -> tuple:
        """The children to keep, their boosts, and a bound on what the others lead to."""
        width = len(children)
        choice, empty = jnp.arange(width)[:, None], prefixes.anchor < 0
        if (patterns := self.problem.weights.patterns) is not None:
            most = patterns.reshape(2 ** (part + 1), -1).max(1)
            missing, present = (take(most, 2 * prefixes.pattern + d) for d in (0, 1))
            children = children + jnp.where(choice == 0, missing, present)

        guess = policy.guesses[part]
        guesses = take(guess, prefixes.anchor.clip(0)), guess[part * width :][:width]
        words, boost, dropped = select(
            children,
            empty,
            policy.sampling,
            policy.floor - policy.bounds[part],
            prefixes.boost,
            guesses,
            policy.uniforms[part],
            self.lanes,
        )
        return Listing.of(words, width), boost, dropped + policy.bounds[part]

    def _extend(
        self,
        part: int,
        prefixes: Prefixes,
        choice: Array,
        lane: Array,
        real: Array,
        state: State,
        terms: Array,
    ) -> State:
        """Condition each chosen prefix's Gaussian on its chosen point."""
        dims, present = self.problem.x.shape[1], choice > 0
        column = take(prefixes.pattern, lane) if self._shares_cov(part) else lane
        empty, mean = take(prefixes.anchor, lane) < 0, _lanes(state.mean, lane)
        if self._shares_cov(part + 1):
            patterns = jnp.arange(2 ** (part + 1))
            cov = self._condition(_lanes(state.cov, patterns // 2), patterns < 2, patterns % 2 > 0)
            rows = _lanes(state.cov[:dims], column)
        else:
            rows = _lanes(state.cov, column)
            cov = self._condition(rows, empty, present)
        normal, free = self._next_part(rows, empty), empty & self.problem.relative
        x = _lanes(self.problem.x[part], choice)
        if frame := self._frame(take(prefixes.anchor, lane)):
            x = jnp.where(free, 0, jnp.stack(frame.view(x)))
        residual = x - mean[:dims]
        density = jnp.where(present & ~free, normal.within(frame).log_density(residual), 0)
        log_weight = take(state.log_weight, lane) + take(terms, choice) + density

        @stage
        def move(
            normal: Normal, residual: Array, rows: Array, mean: Array, free: Array, present: Array
        ) -> Array:
            pairs = zip(normal.whiten(rows[:dims, dims:]), normal.whiten(residual), strict=True)
            shift = jnp.where(
                free, jnp.tile(residual, (len(mean) // dims - 1, 1)), sum(a * b for a, b in pairs)
            )
            return mean[dims:] + jnp.where(present, shift, 0)

        mean = move(normal, residual, rows, mean, free, present)
        return State(jnp.where(real, log_weight, LOG_PADDING), mean, cov)

    def _condition(self, cov: Array, empty: Array, present: Array) -> Array:
        """A point takes away what it explains, but the first only makes the others relative."""
        dims, free = self.problem.x.shape[1], empty & self.problem.relative

        @stage
        def factors(normal: Normal, cov: Array, free: Array, present: Array) -> tuple[Array, Array]:
            cross = cov[:dims, dims:]
            whitened, later = jnp.stack(normal.whiten(cross)), len(cross[0]) // dims
            left = jnp.where(free, jnp.tile(jnp.eye(dims), later)[..., None], whitened)
            right = jnp.where(
                free, cross - jnp.tile(cov[:dims, :dims], (1, later, 1)) / 2, whitened / 2
            )
            return left, right * present

        @stage
        def update(cov: Array, left: Array, right: Array) -> Array:
            pairs = zip(left, right, strict=True)
            return cov[dims:, dims:] - sum(a[:, None] * b + b[:, None] * a for a, b in pairs)

        return update(cov, *factors(self._next_part(cov, empty), cov, free, present))

    def _label(
        self, part: int, prefixes: Prefixes, choice: Array, lane: Array, state: State, boost: Array
    ) -> Prefixes:
        types, width = self.problem.part_types, len(boost)
        old = jax.tree.map(lambda a: _lanes(a, lane), prefixes._replace(state=None))  # type: ignore[arg-type]
        point = take(self.problem.point[part], choice)[None]
        taken = old.taken | {
            types[part]: jnp.concatenate([old.taken.get(types[part], point[:0]), point])
        }
        return Prefixes(
            state,
            old.boost + take(boost.ravel(), choice * boost.shape[1] + lane),
            jnp.where((old.anchor < 0) & (choice > 0), part * width + choice, old.anchor),
            2 * old.pattern + (choice > 0),
            {t: points for t, points in taken.items() if t in types[part + 1 :]},
        )

    def _finish(self, prefixes: Prefixes) -> Found:
        """Sum over the last part's choices."""
        terms, patterns, _, _ = self.problem.weights
        missing = jnp.arange(terms.shape[1])[:, None] == 0

        def total(state: State, last: Array, patterns: Array | None) -> tuple[Array, tuple]:
            leaves = self._children(len(terms) - 1, prefixes._replace(state=state), last[0])
            if patterns is not None:
                without, with_last = (take(patterns, 2 * prefixes.pattern + d) for d in (0, 1))
                leaves += jnp.where(missing, without, with_last)
            leaves = jnp.where(missing & (prefixes.anchor < 0), LOG_PADDING, leaves)
            sums = log_sum_exp(leaves)
            return log_sum_exp(sums + prefixes.boost), (log_sum_exp(sums), leaves)

        arguments, gradient, best = (prefixes.state, terms[-1:], patterns), None, None
        if self.gradient:
            (value, (lower, leaves)), gradient = jax.value_and_grad(total, (0, 1, 2), True)(
                *arguments
            )
        else:
            value, (lower, leaves) = total(*arguments)
        if self.best:
            lane = leaves.max(0).argmax().astype(jnp.int32)
            best = Best(
                leaves[:, lane].max(), lane, leaves[:, lane].argmax()[None].astype(jnp.int32)
            )
        return Found(
            value, lower, jnp.full_like(value, LOG_PADDING), jnp.ones_like(value), gradient, best
        )


@stage
def _lanes(values: Array, index: Array) -> Array:
    """Entries along the last axis. XLA would gather whole columns, and then transpose them."""
    starts = jnp.arange(0, values.size, values.shape[-1]).reshape(*values.shape[:-1], 1)
    return take(values.ravel(), starts + index)
