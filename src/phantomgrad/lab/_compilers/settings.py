"""The rows of the table, and what a back end hands back for one."""

from dataclasses import dataclass
from typing import Literal

DTYPES = ("float32", "float64", "bfloat16", "float16")
_EXPONENTS = {"float32": 30, "float64": 59, "bfloat16": 9, "float16": 13}

UNSAFE_MATH = "unsafe math"
EMULATE_CASTS = "emulate_precision_casts"
ON_GPU = "on a GPU"


@dataclass(frozen=True)
class Setting:
    """One way to compile the probes."""

    backend: str
    dtype: str = "float32"
    options: tuple[str, ...] = ()
    operand: Literal["literal", "argument", "barrier"] = "literal"
    """How each probe's large operand, such as the phantom's C, reaches the compiler."""
    exponent: int | None = None
    """C is 2 to this power; by default, the usual one for the dtype."""

    @property
    def constant(self) -> float:
        return 2.0 ** (self.exponent or _EXPONENTS[self.dtype])

    @property
    def label(self) -> str:
        """What sets this row apart from others of its back end and dtype."""
        words = list(self.options)
        if self.exponent:
            words.append(f"C = 2^{self.exponent}")
        if self.backend.startswith("jax"):
            words.append("C behind a barrier" if self.operand == "barrier" else f"C {self.operand}")
        return (" " if self.options and self.options[0].startswith("-") else ", ").join(words)


@dataclass(frozen=True)
class BackendResult:
    """What a back end computed."""

    version: str
    outputs: list[list[float]]
    """The results of `probes.program`, lane by lane."""
    method: Literal["run", "read"] = "run"
    slopes: list[float] | None = None
    """The phantom's derivative in each lane, where the back end differentiates."""
    long_sum: tuple[float, float] | None = None
    """The compensated and the plain sum of `via_c.TERMS` terms, where the back end loops."""


class UnavailableError(Exception):
    """A back end is missing, or failed. The message says how."""


_C_FLAGS = (("-O3",), ("-O3", "-ffast-math"), ("-O3", "-ffast-math", "-fno-associative-math"))
_INDUCTOR_OPTIONS = ((), (EMULATE_CASTS,), (UNSAFE_MATH,), (UNSAFE_MATH, EMULATE_CASTS))

SETTINGS = (
    *(Setting("eager", dtype) for dtype in DTYPES),
    Setting("torchscript"),
    Setting("export"),
    Setting("aot_eager"),
    *(Setting("inductor", dtype, options) for dtype in DTYPES for options in _INDUCTOR_OPTIONS),
    Setting("inductor", "bfloat16", exponent=30),
    *(Setting("inductor", dtype, (ON_GPU,)) for dtype in ("float32", "bfloat16")),
    Setting("jax"),
    Setting("jax", operand="argument"),
    *(
        Setting("jax.jit", dtype, operand=operand)
        for dtype in ("float32", "bfloat16", "float16")
        for operand in ("literal", "argument", "barrier")
    ),
    *(Setting(compiler, options=flags) for compiler in ("gcc", "clang") for flags in _C_FLAGS),
    Setting("triton"),
    Setting("nvcc", options=("-O3",)),
    Setting("nvcc", options=("-O3", "--use_fast_math")),
)
BACKENDS = tuple(dict.fromkeys(setting.backend for setting in SETTINGS))
