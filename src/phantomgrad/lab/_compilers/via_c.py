"""The probes under gcc, clang and nvcc. The worker's current folder is a scratch folder."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

from phantomgrad.lab._compilers import probes, ptx, source
from phantomgrad.lab._compilers.settings import BackendResult, Setting, UnavailableError

TERMS = 10_000_000
TERM = 0.1
"""The long sum adds `TERMS` copies of the float32 nearest to this."""

_SIZES = f"""
#include <stdio.h>
enum {{ LANES = {probes.LANES}, INPUTS = {probes.INPUTS}, OUTPUTS = {probes.OUTPUTS} }};
"""

# Operands come from standard input, so that the compiler cannot work out the results itself.
_HOST = """
static float in[LANES * INPUTS], out[LANES * OUTPUTS];

int main(void) {
    float term;
    long terms;
    if (scanf("%f %ld", &term, &terms) != 2) return 1;
    for (int i = 0; i < LANES * INPUTS; i++)
        if (scanf("%f", in + i) != 1) return 1;
    for (int lane = 0; lane < LANES; lane++) probes(in + lane * INPUTS, out + lane * OUTPUTS);
    for (int i = 0; i < LANES * OUTPUTS; i++) printf("%a\\n", out[i]);

    float total = 0, carry = 0, plain = 0;
    for (long i = 0; i < terms; i++) {
        float next = term + carry, sum = total + next;
        carry = next - (sum - total);
        total = sum;
    }
    for (long i = 0; i < terms; i++) plain += term;
    printf("%a\\n%a\\n", total, plain);
    return 0;
}
"""

_LAUNCHER = """
static int failed(cudaError_t status) {
    if (status != cudaSuccess) fprintf(stderr, "CUDA error: %s\\n", cudaGetErrorString(status));
    return status != cudaSuccess;
}

int main(void) {
    float *in, *out;
    if (failed(cudaMallocManaged(&in, LANES * INPUTS * sizeof(float)))) return 1;
    if (failed(cudaMallocManaged(&out, LANES * OUTPUTS * sizeof(float)))) return 1;
    for (int i = 0; i < LANES * INPUTS; i++)
        if (scanf("%f", in + i) != 1) return 1;
    for (int lane = 0; lane < LANES; lane++)
        probes<<<1, 1>>>(in + lane * INPUTS, out + lane * OUTPUTS);
    if (failed(cudaGetLastError()) || failed(cudaDeviceSynchronize())) return 1;
    for (int i = 0; i < LANES * OUTPUTS; i++) printf("%a\\n", out[i]);
    return 0;
}
"""


def measure(setting: Setting) -> BackendResult:
    compiler = setting.backend
    if shutil.which(compiler) is None:
        raise UnavailableError(f"{compiler} is not on PATH")
    body = source.statements(source.C, setting.constant)
    function = f"void probes(const float *in, float *out) {{\n{body}}}\n"
    if compiler == "nvcc":
        return _on_gpu(setting, f"{_SIZES}__global__ {function}")
    Path("probes.c").write_text(f"{_SIZES}static {function}{_HOST}")
    _call(compiler, *setting.options, "probes.c", "-o", "probes")
    *results, compensated, plain = _execute(TERM, TERMS)
    return BackendResult(_version(compiler), _lanes(results), long_sum=(compensated, plain))


def _on_gpu(setting: Setting, kernel: str) -> BackendResult:
    if has_gpu():
        Path("probes.cu").write_text(kernel + _LAUNCHER)
        _call("nvcc", *setting.options, "-arch=native", "probes.cu", "-o", "probes")
        return BackendResult(_version("nvcc"), _lanes(_execute()))
    Path("probes.cu").write_text(kernel)
    _call("nvcc", *setting.options, f"-arch=sm_{ptx.ARCHITECTURE}", "--ptx", "probes.cu")
    return ptx.read(Path("probes.ptx").read_text(), _version("nvcc"))


def has_gpu() -> bool:
    """Whether the driver sees an NVIDIA GPU. A CPU build of PyTorch could not tell."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


def _execute(*first: float) -> list[float]:
    operands = [*first, *(value for lane in probes.small_operands("float32") for value in lane)]
    printed = _call("./probes", stdin=" ".join(map(repr, operands)))
    return [float.fromhex(word) for word in printed.split()]


def _lanes(results: list[float]) -> list[list[float]]:
    return [results[i : i + probes.OUTPUTS] for i in range(0, len(results), probes.OUTPUTS)]


def _version(compiler: str) -> str:
    """The compiler's name and version. On macOS, `gcc` is clang, and says so."""
    banner = _call(compiler, "--version")
    number = re.search(r"(?<![\d.])\d+\.\d+\.\d+", banner)
    return f"{'clang' if 'clang' in banner else compiler} {number[0] if number else '(unknown)'}"


def _call(*command: str, stdin: str = "") -> str:
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        cause = next(
            (line for line in lines if "error" in line.lower()), lines[-1] if lines else ""
        )
        raise UnavailableError(f"{command[0]} ended with status {done.returncode}. {cause}".strip())
    return done.stdout
