"""A PEFT LoRA adapter as the weights that it gives when merged into its base.

An adapted weight is `W + scale * B @ A`. DoRA then rescales each output unit to a learnt norm.
Merged weights are computed a strip at a time, and never stored.
"""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from phantomgrad._diff import layouts, pairing
from phantomgrad._diff.boxes import Array, Box
from phantomgrad._diff.checkpoint import Checkpoint
from phantomgrad._diff.tensors import Tensor, put
from phantomgrad._errors import InputError
from phantomgrad._report import wording

# A whole PeftModel's state dict has the adapter's name, usually "default", in these too.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<role>(embedding_)?[AB]|magnitude_vector)"
    r"(\.(?!bias$|weight$)[^.]+)?(\.weight)?"
)
_WRAPPING = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save\.[^.]+)\.")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The other initialisations, such as PiSSA, also rewrite the base."""
_VARIANTS = re.compile(
    r"use_(?!rslora|dora)\w+|(?!eva|runtime|megatron)\w+_config|layer_replication"
)
"""Options under which the merged weight may not be what `_Merged` computes."""
_STRIP = 1 << 20


@dataclass(frozen=True)
class _AdapterConfig:
    """`adapter_config.json`, with PEFT's defaults."""

    peft_type: str = "LORA"
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], int] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True

    def scale(self, module: str, rank: int) -> float | None:
        """The factor on `B @ A`, or None if this is not the rank that was configured."""
        if rank != _lookup(self.rank_pattern, module, self.r):
            return None
        alpha = _lookup(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _lookup(patterns: Mapping[re.Pattern[str], float] | None, module: str, default: float) -> float:
    """The value of the first pattern that matches an ending of the module's name, as in PEFT."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    for pattern, value in (patterns or {}).items():
        if any(pattern.fullmatch(module, start) for start in starts):
            return value
    return default


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Whether it has LoRA factors, or is the file in which PEFT saves any kind of adapter."""
    has_factors = any(map(_FACTOR.fullmatch, checkpoint.state_dicts[""]))
    return has_factors or checkpoint.files[0].stem == "adapter_model"


def merged(base: Checkpoint, tuned: Checkpoint) -> Checkpoint:
    """`tuned` with its adapter merged. Any other checkpoint, and one of two adapters, as it is.

    Factors that cannot be merged stay under their own names, and so are reported as unchecked.
    """
    if is_adapter(base) or not is_adapter(tuned):
        return tuned
    whole: dict[str, Tensor] = {}
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in pairing.unwrapped(tuned.state_dicts[""]).items():
        bare = _WRAPPING.sub("", name)
        if factor := _FACTOR.fullmatch(bare):
            put(modules.setdefault(factor["module"], {}), factor["role"], tensor)
        else:
            put(whole, bare, tensor)

    # From here on, tensors have the base's names.
    original = pairing.unwrapped(base.state_dicts[""])
    names = pairing.renaming({**whole, **{f"{m}.weight": None for m in modules}}, original)
    tensors = original | {names[name]: tensor for name, tensor in whole.items()}
    for name in whole:  # Beside each of its `modules_to_save`, a PeftModel keeps the base's.
        before = original.get(names.get(name.replace(".original_module.", "."), ""))
        if ".original_module." in name and before and pairing.is_equal(before, whole[name]):
            del tensors[names[name]]
    if not any(name in original for name in names.values()) and modules:
        raise InputError(
            f"{tuned.label} adapts {next(iter(modules))!r}, which {base.label} does not have. "
            "Give the model that the adapter was trained on."
        )
    config, problem = _read_config(tuned.files[0].with_name(layouts.ADAPTER_CONFIG))
    if config is None and not any(names[name] in original for name in whole):
        raise InputError(f"{tuned.label} is an adapter that cannot be merged: {problem}.")

    weights = {module: tensors.get(names[f"{module}.weight"]) for module in modules}
    # GPT-2 keeps its weights transposed. Only those that are not square show that.
    is_transposed = any(_is_transposed(weights[m], factors) for m, factors in modules.items())
    count = 0
    for module, factors in modules.items():
        weight = weights[module]
        if config and weight and (new := _merge(module, weight, factors, config, is_transposed)):
            tensors[names[f"{module}.weight"]] = new
            count += 1
        else:
            tensors |= {f"{module}.lora_{role}": factor for role, factor in factors.items()}
    merging = f"{tuned.label} was merged into {wording.count(count, 'tensor')} of {base.label}."
    gaps = [f"The adapter in {tuned.label} was not merged: {problem}"] if problem else []
    return replace(
        tuned,
        state_dicts={**tuned.state_dicts, "": tensors},
        gaps=(*tuned.gaps, *gaps),
        scope=(*tuned.scope, merging),
    )


def _read_config(path: Path) -> tuple[_AdapterConfig | None, str]:
    """The configuration, or else why the adapter cannot be merged."""
    if not path.exists():
        return None, f"its scale is in {path.name}, which is not beside it"
    from pydantic import TypeAdapter, ValidationError  # It would slow the start of every diff.

    options = layouts.read_json(path)
    try:
        config = TypeAdapter(_AdapterConfig).validate_python(options)
    except ValidationError as errors:
        error = errors.errors()[0]
        field = "".join(f"{part}: " for part in error["loc"][:1])
        raise InputError(f"{path} is not a PEFT configuration: {field}{error['msg']}.") from None
    others = [name for name, value in options.items() if value and _VARIANTS.fullmatch(name)]
    if config.init_lora_weights not in _PLAIN_INITS:
        others.append("init_lora_weights")
    if config.peft_type != "LORA":
        others = [config.peft_type]
    if others:
        return None, (
            f"it uses {', '.join(others)}, and phantomgrad merges only LoRA, rsLoRA and DoRA. "
            "Save the result of merge_and_unload(), and compare that"
        )
    return config, ""


def _is_transposed(weight: Tensor | None, factors: Mapping[str, Tensor]) -> bool:
    if weight is None or not factors.keys() >= {"A", "B"}:
        return False
    shape = (*factors["A"].shape[1:], *factors["B"].shape[:1])
    return weight.shape == shape != shape[::-1] and len(shape) == 2


def _merge(
    module: str,
    weight: Tensor,
    factors: Mapping[str, Tensor],
    config: _AdapterConfig,
    is_transposed: bool,
) -> Tensor | None:
    """The merged weight, or None if the factors do not fit the weight and the configuration."""
    kind = "embedding_" if "embedding_A" in factors else ""
    roles = {f"{kind}A", f"{kind}B", *["magnitude_vector"] * config.use_dora}
    if factors.keys() != roles or not all(
        t.is_weight and t.size for t in (weight, *factors.values())
    ):
        return None
    a, b, magnitude = factors[f"{kind}A"], factors[f"{kind}B"], factors.get("magnitude_vector")
    if min(len(a.shape), len(b.shape)) < 2 or b.size != b.shape[0] * a.shape[0]:
        return None
    outputs, inputs = b.shape[0], a.size // a.shape[0]
    bounds = weight.planes()[0].bounds
    if outputs == inputs:
        is_transposed = bool(kind) or is_transposed or config.fan_in_fan_out
    else:
        is_transposed = bounds.height == inputs
    shape = (inputs, outputs) if is_transposed else (outputs, inputs)
    scale = config.scale(module, a.shape[0])
    fits = (bounds.height, bounds.width) == shape and bounds.size == weight.size
    if scale is None or not fits or (magnitude and magnitude.size != outputs):
        return None
    return Tensor(weight.shape, "float32", _Merged(weight, a, b, scale, is_transposed, magnitude))


@dataclass(frozen=True)
class _Merged:
    """The elements of an adapted weight."""

    weight: Tensor
    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool
    """Whether the weight has a row for each input, as an embedding has."""
    magnitude: Tensor | None

    def __call__(self, box: Box, stride: int, height: int) -> Iterator[Array]:
        for strip, values in self._sums(box, stride, height):
            if self.magnitude:
                rows, columns = strip.index
                values *= self._gains[columns] if self.is_transposed else self._gains[rows, None]
            yield values

    def _sums(self, box: Box, stride: int, height: int) -> Iterator[tuple[Box, Array]]:
        a, b = _values(self.a), _values(self.b) * np.float32(self.scale)
        left, right = (a.T, b.T) if self.is_transposed else (b, a)
        strips = box.pieces(height, box.width)
        for strip, values in zip(strips, self.weight.source(box, stride, height), strict=True):
            rows, columns = strip.index
            yield strip, left[rows] @ right[:, columns] + values

    @functools.cached_property
    def _gains(self) -> Array:
        """For DoRA, each output's learnt norm over its norm in `W + scale * B @ A`."""
        assert self.magnitude
        bounds = self.weight.planes()[0].bounds
        sums = self._sums(bounds, bounds.width, max(_STRIP // bounds.width, 1))
        parts = [np.square(v, dtype=float).sum(axis=int(not self.is_transposed)) for _, v in sums]
        squares: Any = sum(parts) if self.is_transposed else np.concatenate(parts)
        with np.errstate(all="ignore"):
            gains: Array = _values(self.magnitude).ravel() / np.sqrt(squares)
        return gains.astype(np.float32)


def _values(factor: Tensor) -> Array:
    """A whole factor, with a row for each index of its first dimension."""
    rows = [plane.raw(plane.bounds) for plane in factor.planes()]
    return np.concatenate(rows).reshape(factor.shape[0], -1)
