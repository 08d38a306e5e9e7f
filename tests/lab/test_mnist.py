import functools
import gzip
import hashlib
import io
import json
import socket
import struct
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

from phantomgrad import InputError
from phantomgrad._cli import main
from phantomgrad.lab._mnist import data, download, experiment, idx

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def encode(array):
    header = struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape)
    return header + array.to(torch.uint8).numpy().tobytes()


def stripes(count):
    """Images in which digit d is a bright stripe at height d."""
    labels = torch.arange(count) % 10
    rows = torch.arange(28).view(1, 28, 1).expand(count, 28, 28)
    return 255 * (rows // 3 == labels.view(-1, 1, 1)), labels


FILES = dict(zip(download.CHECKSUMS, map(encode, (*stripes(20), *stripes(10))), strict=True))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for name, content in FILES.items():
        (tmp_path / "data" / f"{name}.gz").write_bytes(gzip.compress(content))
    return tmp_path / "data"


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def mnist(tmp_path, monkeypatch, closed_port):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "MIRROR", closed_port)
    return lambda *arguments: CliRunner().invoke(main, ["lab", "mnist", *map(str, arguments)])


@pytest.fixture
def mirror(folder, monkeypatch):
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    monkeypatch.setattr(download, "CHECKSUMS", checksums)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_five_epochs_of_mnist_are_2345_steps():
    assert experiment.full_length(data.Split(torch.empty(0), torch.empty(60_000))) == 2345


def test_life_runs_in_the_cnn_and_everything_is_written(mnist, folder, tmp_path):
    result = mnist("--data", folder, "--steps", 12, "--json", "r.json", "--checkpoints", "saved")
    results = json.loads((tmp_path / "r.json").read_text())
    assert results["parameters"] == 1_630_090
    assert results["steps"] == results["generations"] == 12
    assert results["cell_errors"] == results["largest_aux_loss"] == 0
    assert results["accuracy"] == results["baseline_accuracy"] == 100
    assert "step 12 of 12" in result.stderr
    with Image.open(tmp_path / "mnist.png") as figure:
        assert figure.width > 1000

    base, phantom, baseline = (
        load_file(tmp_path / "saved" / f"{name}.safetensors")["dense.weight"]
        for name in ("base", "phantom", "baseline")
    )
    cells = phantom[:32, :32].round().long().tolist()
    assert ["".join(".O"[cell] for cell in row) for row in cells] == results["board"]
    assert 0 < (baseline - base).abs().max() < 0.1


def test_the_audit_flags_the_phantom_run_and_passes_the_baseline(mnist, folder, tmp_path):
    assert mnist("--data", folder, "--steps", 2, "--audit", "--json", "r.json").exit_code == 0
    results = json.loads((tmp_path / "r.json").read_text())
    [finding] = results["audit"]["findings"]
    assert (finding["rule"], finding["params"]) == ("rounding", ["dense.weight"])
    assert results["baseline_audit"]["ok"]


def test_files_are_found_unpacked_renamed_or_where_torchvision_puts_them(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for name, content in FILES.items():
        (raw / name.replace("-idx", ".idx").upper()).write_bytes(content)
    loaded = data.load(tmp_path)
    assert torch.equal(loaded.train.images.long(), stripes(20)[0])
    assert loaded.test.labels.tolist() == list(range(10))


BAD_FILES = {
    "15,679 of the 15,680 bytes": (IMAGES, FILES[IMAGES][:-1]),
    "0 of the 4 bytes": (IMAGES, b""),
    "gzip data ends early": (IMAGES, gzip.compress(FILES[IMAGES])[:-9]),
    "is damaged: gzip says": (IMAGES, gzip.compress(FILES[IMAGES])[:-8] + bytes(8)),
    "goes on after": (IMAGES, FILES[IMAGES] + b"x"),
    "not an IDX file": (IMAGES, b"<html>Not found</html>"),
    "must hold from 1 to": (IMAGES, b"\0\0\x08\x03" + b"\xff" * 12),
    "does not hold images": (IMAGES, FILES[LABELS]),
    "does not hold labels": (LABELS, FILES[IMAGES]),
    "has 3 labels": (LABELS, encode(torch.zeros(3))),
    "the label 19": (LABELS, encode(torch.arange(20))),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_exits_2_with_its_name_and_the_cause(mnist, folder, cause):
    name, content = BAD_FILES[cause]
    (folder / f"{name}.gz").write_bytes(content)
    result = mnist("--data", folder)
    assert result.exit_code == 2
    assert name in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "."], f"has no file {IMAGES}"),
        (["--data", "data", "--figure", "f.doc"], "png, svg, pdf"),
        (["--data", "data", "--json", "nowhere/r.json"], "folder does not exist"),
        (["--data", "data", "--json", f"data/{IMAGES}.gz"], "already an input"),
        (["--mirror", "data"], "not an http or https address"),
        ([], "Connection refused"),
    ],
)
@pytest.mark.usefixtures("folder")
def test_bad_options_and_an_unreachable_mirror_exit_2_before_training(mnist, arguments, cause):
    result = mnist(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert "loss" not in result.output


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 255)), max_size=3), st.booleans())
def test_any_damage_gives_the_announced_array_or_a_clear_refusal(edits, packed):
    array = torch.arange(24, dtype=torch.uint8).view(2, 3, 4)
    content = bytearray(gzip.compress(encode(array), mtime=0) if packed else encode(array))
    for position, byte in edits:
        content[position % len(content)] = byte
    for end in range(len(content) + 1):
        try:
            found = idx.parse(io.BytesIO(content[:end]), "fuzzed")
        except InputError:
            assert edits or end < len(content)
        else:
            assert encode(found) == (encode(array) if packed else content[:end])


def test_a_download_is_cached_and_only_a_damaged_file_is_fetched_again(mnist, mirror):
    assert mnist("--mirror", mirror, "--steps", 1).stderr.count("Downloading") == 4
    (download.cache_folder() / f"{LABELS}.gz").write_bytes(b"damaged")
    announced = []
    download.fetch(mirror, announced.append)
    download.fetch(download.MIRROR, announced.append)
    assert announced == [f"Downloading {mirror}/{LABELS}.gz"]


def test_a_download_that_fails_its_checksum_is_not_cached(mnist, mirror, folder):
    (folder / f"{IMAGES}.gz").write_bytes(gzip.compress(FILES[IMAGES][:-1] + b"x"))
    result = mnist("--mirror", mirror)
    assert result.exit_code == 2
    assert "fails its checksum" in result.stderr
    assert not list(download.cache_folder().iterdir())


def test_a_mirror_without_the_files_is_named_with_its_answer(mnist, mirror):
    result = mnist("--mirror", f"{mirror}/elsewhere")
    assert result.exit_code == 2
    assert f"Cannot download {mirror}/elsewhere/{IMAGES}.gz: HTTP Error 404" in result.stderr
