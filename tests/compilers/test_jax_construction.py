import jax
import jax.numpy as jnp
import numpy as np
import pytest

from phantomgrad import InputError
from phantomgrad.lab.jax import hidden_detach, phantom_identity, phantom_loss, transition_loss

eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def life(board):
    alive = (board > 0.5).astype(jnp.int32)
    block = sum(jnp.roll(alive, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
    return (block == 3) | ((block == 4) & (alive == 1))


def plain_life(cells, size):
    def neighbours(y, x):
        around = {((y + i) % size, (x + j) % size) for i in (-1, 0, 1) for j in (-1, 0, 1)}
        return len(cells & around - {(y, x)})

    return {
        cell
        for cell in np.ndindex(size, size)
        if neighbours(*cell) == 3 or (neighbours(*cell) == 2 and cell in cells)
    }


@eager_and_jitted
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_values_and_derivatives_part_company(wrap, dtype):
    u = jnp.array([0.5, -3.0, 11.0], dtype)

    def both(function):
        value, slope = wrap(jax.vmap(jax.value_and_grad(function)))(u)
        assert value.dtype == slope.dtype == u.dtype
        return value.tolist(), slope.tolist()

    assert both(phantom_identity) == ([0, 0, 0], [1, 1, 1])
    assert both(hidden_detach) == (u.tolist(), [0, 0, 0])


@eager_and_jitted
def test_two_weights_follow_the_published_cycle(wrap):
    step = wrap(jax.value_and_grad(lambda t: transition_loss(t, lambda s: s[::-1].at[0].mul(-1))))
    theta, seen = jnp.array([1.0, 0.0]), []
    for _ in range(4):
        loss, gradient = step(theta)
        theta -= gradient
        seen.append((float(loss), gradient.tolist(), theta.tolist()))
    assert seen == [
        (0, [1, -1], [0, 1]),
        (0, [1, 1], [-1, 0]),
        (0, [-1, 1], [0, -1]),
        (0, [-1, -1], [1, 0]),
    ]


@eager_and_jitted
def test_a_glider_comes_home_round_the_torus(wrap):
    size, lr = 8, 0.125
    cells = start = {(0, 1), (1, 2), (2, 0), (2, 1), (2, 2)}
    theta = jnp.array([[float((y, x) in cells) for x in range(size)] for y in range(size)])
    step = wrap(jax.value_and_grad(lambda t, lr: transition_loss(t, life, lr)))
    for _ in range(4 * size):
        loss, gradient = step(theta, lr)
        theta -= lr * gradient
        cells = plain_life(cells, size)
        assert loss == 0
        assert set(map(tuple, np.argwhere(theta).tolist())) == cells
    assert cells == start


def test_the_window_does_not_limit_the_gradient():
    theta = jnp.ones(2, "float16")
    assert jax.grad(phantom_loss)(theta, jnp.array([6e4, -0.25])).tolist() == [6e4, -0.25]


def test_a_value_outside_the_window_raises_or_is_nan_when_traced():
    function = jax.value_and_grad(lambda u: phantom_identity(u, constant=2.0**30))
    assert function(64.0) == (0, 1)
    with pytest.raises(InputError, match=r"\[-32, 64\]"):
        function(65.0)
    assert np.isnan(jax.jit(function)(65.0)).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: phantom_identity(jnp.arange(2)), "int32"),
        (lambda: phantom_identity(jnp.nan), "finite"),
        (lambda: phantom_loss(jnp.ones(2), jnp.ones(3)), "does not fit"),
        (lambda: phantom_loss(jnp.ones(2), jnp.inf), "not finite"),
        (lambda: transition_loss(jnp.ones(2), jnp.sum), "one value for each"),
        (lambda: transition_loss(jnp.ones(2), jnp.negative, lr=0), "lr must be"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
