"""What differs between devices: random state, autocast, double precision and free memory."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

HOST = torch.device("cpu")


class RandomSource(Protocol):
    """A `torch.Generator`, or a device's default one."""

    def get_state(self) -> Tensor: ...

    def set_state(self, state: Tensor, /) -> object: ...


RandomStates = tuple[tuple[RandomSource, Tensor], ...]


@dataclass(frozen=True)
class _DefaultGenerator:
    device: torch.device

    def get_state(self) -> Tensor:
        state: Tensor = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def set_state(self, state: Tensor, /) -> None:
        torch.get_device_module(self.device).set_rng_state(state, self.device)


def _accelerator_type() -> str | None:
    accelerator = torch.accelerator.current_accelerator()
    return None if accelerator is None else accelerator.type


def accelerators() -> list[torch.device]:
    """Those that the process can use. Asking does not initialise one."""
    if (kind := _accelerator_type()) is None:
        return []
    module = torch.get_device_module(kind)
    if not getattr(module, "is_initialized", module.is_available)():
        return []
    return [torch.device(kind, index) for index in range(module.device_count())]


def random_states(devices: Iterable[torch.device]) -> RandomStates:
    """The default generators that work on these devices draws from, each with its state."""
    kind = _accelerator_type()
    sources: list[RandomSource] = [torch.default_generator]
    sources += [_DefaultGenerator(device) for device in set(devices) if device.type == kind]
    return states_of(sources)


def states_of(sources: Iterable[RandomSource]) -> RandomStates:
    return tuple((source, source.get_state()) for source in sources)


@contextlib.contextmanager
def drawing_from(states: RandomStates) -> Iterator[None]:
    """Set generators to these states, and afterwards back to the ones that they have now."""
    now = states_of(source for source, _ in states)
    try:
        for source, state in reversed(states):  # of two states of one generator, the first counts
            source.set_state(state)
        yield
    finally:
        for source, state in now:
            source.set_state(state)


def autocast_types() -> list[str]:
    kinds = ("cpu", _accelerator_type())
    return [kind for kind in kinds if kind and torch.amp.is_autocast_available(kind)]


def autocast_settings() -> dict[str, torch.dtype]:
    enabled = filter(torch.is_autocast_enabled, autocast_types())
    return {kind: torch.get_autocast_dtype(kind) for kind in enabled}


@contextlib.contextmanager
def autocasting(settings: dict[str, torch.dtype]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, dtype in settings.items():
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Apple's MPS has not, nor have some of Intel's GPUs."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError):
        return False
    return True


def uses_tf32(device: torch.device, *, convolution: bool) -> bool:
    """Whether float32 products on this device may round their operands to 10 bits."""
    if device.type != "cuda":
        return False
    backends = torch.backends
    setting = backends.cudnn.conv if convolution else backends.cuda.matmul  # type: ignore[attr-defined]
    return bool(setting.fp32_precision == "tf32")


def read(numbers: Sequence[Tensor]) -> list[float]:
    """The values of many real scalars. The host waits for the device once, and not for each."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for place, number in enumerate(numbers):
        groups.setdefault((number.device, number.dtype), []).append(place)
    values = [0.0] * len(numbers)
    for places in groups.values():
        column = torch.stack([numbers[place] for place in places]).tolist()
        for place, value in zip(places, column, strict=True):
            values[place] = value
    return values


def free_memory(device: torch.device) -> int | None:
    """The bytes that torch could still allocate on an accelerator. None if it shares the host's."""
    module = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    if module is None or not hasattr(module, "mem_get_info"):
        return None
    free, total = module.mem_get_info(device)
    allocated = module.memory_allocated(device)
    share = getattr(module, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return int(min(free + module.memory_reserved(device), share * total) - allocated)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, cuDNN and MPS raise plain RuntimeErrors.
    phrases = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )
