import argparse
import collections
import datetime
import os
import pickle
import zipfile
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from checkpoint_samples import (
    EXPECTED,
    changed,
    diff,
    found,
    gaps,
    pickled,
    refusal,
    save,
    sharded,
    two_levels,
    weights,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from report_samples import command
from torch import nn

from phantomgrad._diff.boxes import Box
from phantomgrad._diff.checkpoint import open_checkpoint
from phantomgrad._diff.tensors import FileBytes

OLD_FORMAT = {"_use_new_zipfile_serialization": False}
PLAIN_OBJECTS = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs"), dtype=torch.bfloat16),
    "best": np.float64(0.5),
    "version": torch.__version__,
    "saved": datetime.datetime(2024, 1, 1),
    "seen": collections.defaultdict(list, a={1, 2}),
    "rng": [torch.get_rng_state(), np.random.RandomState(0).get_state()],
}


def as_module(tensors):
    body = nn.ModuleDict({"embed": nn.Embedding(100, 64), "fc": nn.Linear(128, 96, bias=False)})
    module = nn.ModuleDict({"body": body})
    module.load_state_dict(tensors)
    return module


def without_crcs(tensors):
    torch.serialization.set_crc32_options(False)
    try:
        return pickled(tensors)
    finally:
        torch.serialization.set_crc32_options(True)


def rezipped(file, edit=lambda _name, data: data):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile("new.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))
    return "new.pt"


def to_big_endian(name, data):
    if "/data/" in name:
        return np.frombuffer(data, "<f4").astype(">f4").tobytes()
    return b"big" if name.endswith("byteorder") else data


def fortran(tensor):
    return np.asfortranarray(tensor.numpy())


def npz(write, arrays):
    write("tuned.npz", **arrays)
    return "tuned.npz"


def half_precision_folder(tensors):
    index = Path(sharded(tensors), "model.safetensors.index.json")
    return index.rename(index.with_name("model.safetensors.index.fp16.json")).parent


FORMS = {
    "state dict": pickled,
    "old format": lambda t: pickled(t, _use_new_zipfile_serialization=False),
    "training state": lambda t: pickled({"epoch": 3, "state_dict": t, "moments": [weights(9)]}),
    "transposed in memory": lambda t: pickled(changed(t, value=lambda x: x.T.contiguous().T)),
    "view": lambda t: pickled(changed(t, value=lambda x: torch.cat([x * 0, x])[len(x) :])),
    "protocol 4": lambda t: pickled(t, pickle_protocol=4),
    "protocol 5": lambda t: pickled(t, pickle_protocol=5),
    "old format, protocol 4": lambda t: pickled(t, pickle_protocol=4, **OLD_FORMAT),
    "parameters": lambda t: pickled(changed(t, value=torch.nn.Parameter)),
    "whole module": lambda t: pickled(as_module(t)),
    "beside plain objects": lambda t: pickled({"model": t, **PLAIN_OBJECTS}),
    "old format, beside them": lambda t: pickled({"model": t, **PLAIN_OBJECTS}, **OLD_FORMAT),
    "no CRCs": without_crcs,
    "zipped again": lambda t: rezipped(pickled(t)),
    "big-endian": lambda t: rezipped(pickled(t), to_big_endian),
    "pickled arrays": lambda t: pickled(changed(t, value=torch.Tensor.numpy)),
    "pickled arrays, protocol 5": lambda t: pickled(changed(t, value=fortran), pickle_protocol=5),
    "npz": lambda t: npz(np.savez, changed(t, value=torch.Tensor.numpy)),
    "compressed npz": lambda t: npz(np.savez_compressed, changed(t, value=fortran)),
    "half-precision index": half_precision_folder,
    "folder": sharded,
    "index": lambda t: sharded(t) + "/model.safetensors.index.json",
    "DDP and compile": lambda t: changed(t, lambda name: f"module._orig_mod.{name}"),
    "compiled part": lambda t: changed(t, lambda name: name.replace("body.", "body._orig_mod.")),
    "float16": lambda t: changed(t, value=torch.Tensor.half),
    "bfloat16": lambda t: pickled(changed(t, value=torch.Tensor.bfloat16)),
    "float64": lambda t: changed(t, value=torch.Tensor.double),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_a_checkpoint_gives_the_same_report(base, tuned, form):
    report = diff(base, form(tuned))
    assert (found(report), report["unchecked"]) == (EXPECTED, [])


FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", *FLOAT8, "int64"])
def test_values_are_streamed_exactly(dtype):
    tensors = {name: (torch.randn(7, 9) * 5).to(getattr(torch, dtype)) for name in "ab"}
    for file in (save("a", tensors), pickled(tensors)):
        tensor = open_checkpoint(file).tensors["b"]
        (matrix,) = tensor.planes()
        assert isinstance(tensor.source, FileBytes)
        assert matrix.read(matrix.bounds).tolist() == tensors["b"].float().tolist()


def test_tensors_of_mixed_dtypes_are_each_found_in_a_safetensors_file():
    tensors = {"c": torch.ones(3, dtype=torch.complex64), "none": torch.ones(0), "a": weights(2, 3)}
    tensors |= {"b": torch.ones(5, dtype=torch.bool), "z": weights(3, 3).half()}
    opened = open_checkpoint(save("a", tensors)).tensors
    for name in "az":
        (matrix,) = opened[name].planes()
        assert matrix.read(matrix.bounds).tolist() == tensors[name].float().tolist()


def test_channels_last_convolution_is_read_in_its_logical_order():
    weight = weights(6, 5, 3, 3)
    file = pickled({"w": weight.contiguous(memory_format=torch.channels_last)})
    (matrix,) = open_checkpoint(file).tensors["w"].planes()
    assert matrix.read(Box(1, 4, 7, 30)).tolist() == weight.flatten(1)[1:4, 7:30].tolist()


def test_hub_name_is_read_from_the_hubs_cache(base, tuned, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commit = "a" * 40
    sharded(tuned, f"hub/models--team--tuned/snapshots/{commit}")
    Path("hub/models--team--tuned/refs").mkdir()
    Path("hub/models--team--tuned/refs/main").write_text(commit)
    assert found(diff(base, "team/tuned")) == EXPECTED
    assert "no file or folder team/other" in refusal(save("base", base), "team/other")


def test_bare_body_matches_a_model_with_a_head(base, tuned):
    report = diff(changed(base, lambda n: n.removeprefix("body.")), tuned | {"head": weights(2, 9)})
    assert found(report) == EXPECTED
    assert gaps(report).startswith("1 tensor is only in step1.safetensors")


@pytest.mark.parametrize("tie", [lambda x: x, torch.clone], ids=["shared", "copied"])
@pytest.mark.parametrize("in_base", [False, True])
def test_tied_weight_makes_one_finding_with_both_names(base, tuned, tie, in_base):
    for tensors in (tuned, base)[: 1 + in_base]:
        tensors["head.weight"] = tie(tensors["body.fc.weight"])
    report = diff(pickled(base, "base.pt"), pickled(tuned))
    assert [f["params"] for f in report["findings"]] == [["body.fc.weight", "head.weight"]]
    assert report["unchecked"] == []


def test_resized_vocabulary_is_compared_and_its_new_rows_are_searched(base, tuned):
    tuned["body.embed.weight"] = torch.cat([tuned["body.embed.weight"], weights(64, 64)])
    tuned["body.embed.weight"][120:152, :32] = two_levels(32, 32)
    report = diff(base, tuned)
    assert found(report) == [("few-levels", "body.embed.weight", [[120, 152], [0, 32]]), *EXPECTED]
    assert "body.embed.weight [100, 64] to [164, 64]" in gaps(report)


def test_what_cannot_be_compared_is_listed(base):
    old = {
        "gone": weights(3),
        "grown": weights(3, 3),
        "codes": torch.arange(9),
        "n": torch.tensor(0),
    }
    new = {"grown": weights(4, 4), "codes": torch.arange(9) + 1, "n": torch.tensor(5)}
    files = save("base", base | old), save("tuned", base | new)
    assert sorted(gaps(diff(*files)).splitlines()) == [
        "1 tensor is not dense floating point: codes",
        "1 tensor is of another shape, with no change measured: grown [3, 3] to [4, 4]",
        "1 tensor is only in base.safetensors: gone",
    ]
    assert command("diff", *files, "--strict").exit_code == 10


@pytest.mark.parametrize("write", [lambda t: save("tuned", t), pickled], ids=["safetensors", "pt"])
@pytest.mark.parametrize("length", [0, 5, 40, 20_000])
def test_truncated_file_is_refused(base, tuned, write, length):
    file = write(tuned)
    os.truncate(file, length)
    assert f"{file} is " in refusal(save("base", base), file)
    assert "truncated" in refusal("base.safetensors", file)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.booleans(), st.integers(0, 200), st.binary(min_size=1, max_size=4))
def test_damaged_header_never_gives_a_traceback(is_pickle, offset, junk):
    tensors = {"a": torch.ones(4, 4), "b": torch.ones(3)}
    file = Path(pickled(tensors) if is_pickle else save("tuned", tensors))
    data = file.read_bytes()
    file.write_bytes(data[:offset] + junk + data[offset + len(junk) :])
    result = command("diff", save("base", tensors), file)
    assert result.exit_code == 0 or (result.exit_code == 2 and file.name in result.stderr)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickle_that_holds_code_is_refused_and_not_run(base, is_zip):
    file = pickled(base | {"extra": MakesAFolder()}, _use_new_zipfile_serialization=is_zip)
    message = refusal(save("base", base), file)
    assert "holds code" in message
    assert "mkdir" in message
    assert not Path("ran").exists()


class CallsItsOwnCode:
    def __reduce__(self):
        return Path.mkdir, (Path("ran"),)


@pytest.mark.parametrize("protocol", [2, 4])
def test_unknown_call_is_unchecked_and_not_run(base, tuned, protocol):
    report = diff(base, pickled(tuned | {"extra": CallsItsOwnCode()}, pickle_protocol=protocol))
    assert found(report) == EXPECTED
    assert "refers to code, which phantomgrad neither ran nor examined" in gaps(report)
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_files_that_only_look_like_checkpoints_are_named_for_what_they_are(base):
    file = save("base", base)
    Path("plain.pkl").write_bytes(pickle.dumps({"lr": 0.1}))
    assert "a pickle that torch.save did not write" in refusal(file, "plain.pkl")
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.write(file)
    assert "a ZIP archive that torch.save did not write" in refusal(file, "model.zip")
    Path("model.gguf").write_bytes(b"GGUF\3\0\0\0")
    assert "a GGUF file" in refusal(file, "model.gguf")
    torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save("traced.pt")
    assert "TorchScript" in refusal(file, "traced.pt")


def test_missing_shard_or_index_is_named(base, tuned):
    files = save("base", base), sharded(tuned)
    Path("model/model-00002-of-00002.safetensors").unlink()
    assert "shard model-00002-of-00002.safetensors is missing" in refusal(*files)
    Path("model/model.safetensors.index.json").unlink()
    assert "index (*.index.json) is missing" in refusal(*files)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.safetensors", "<html>Not found</html>", "corrupt"),
        ("a.bin", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.pt", "some notes", "neither a safetensors file nor a PyTorch file"),
        ("config.json", "{}", "not an index of shards"),
        ("a.index.json", '{"weight_map": {"w": "../w.bin"}}', "outside its folder"),
        ("b.index.json", r'{"weight_map": {"w": "\u001b[2J"}}', r"shard \x1b[2J is missing"),
    ],
)
def test_file_that_is_no_checkpoint_is_refused(base, name, text, cause):
    Path(name).write_text(text)
    assert cause in refusal(save("base", base), name)


def test_mistaken_arguments_are_refused(base):
    file = save("base", base)
    assert "no such file" in refusal(file, "absent.safetensors")
    assert "two checkpoints of one model" in refusal(file, save("other", {"x": weights(3)}))
    assert "would overwrite" in refusal(file, file, "--json", file)
    Path("empty").mkdir()
    assert "holds no checkpoint" in refusal(file, "empty")
