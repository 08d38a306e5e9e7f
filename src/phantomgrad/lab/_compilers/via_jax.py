"""The probes under JAX, eagerly and through XLA."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from phantomgrad.lab._compilers import probes
from phantomgrad.lab._compilers.settings import BackendResult, Setting


def measure(setting: Setting) -> BackendResult:
    literals = probes.large_operands(setting.constant)

    def program(arguments: Sequence[jax.Array], small: Sequence[jax.Array]) -> list[jax.Array]:
        if setting.operand == "barrier":
            hidden = jax.lax.optimization_barrier([jnp.asarray(x, setting.dtype) for x in literals])
            return probes.program(hidden, small)
        return probes.program(arguments if setting.operand == "argument" else literals, small)

    compiled = jax.jit(program) if setting.backend == "jax.jit" else program
    arguments = [jnp.asarray(value, setting.dtype) for value in literals]
    u, *others = jnp.asarray(probes.small_operands(setting.dtype), setting.dtype).T
    results = compiled(arguments, [u, *others])
    slopes = jax.grad(lambda u: compiled(arguments, [u, *others])[0].sum())(u)
    return BackendResult(
        f"jax {jax.__version__} ({jax.default_backend()})",
        jnp.stack(results, axis=1).tolist(),
        slopes=slopes.tolist(),
    )
