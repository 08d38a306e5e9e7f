"""The same training data in each form that people keep it in."""

import csv
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from checkpoint_samples import diff, refusal, save, weights
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from phantomgrad._diff import id_files

EXAMPLES = ['café, "the"\ncat', "naïve; dog"]
WORDS = ["?", "café", ",", '"', "the", "cat", "naïve", ";", "dog", "says", "text", "id"]
USED = range(1, 9)
SAYS = WORDS.index("says")


@pytest.fixture(autouse=True)
def _checkpoints(_seeded_in_empty_folder):
    """A model that was trained on `EXAMPLES`, and whose unused row 40 was written to."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.role }} says {{ m.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained("tuned")
    table = weights(64, 16)
    save("base", {"embed.weight": table})
    table[[*USED, 40]] += weights(9, 16)
    save("tuned/model", {"embed.weight": table})


def odd_rows(*options, tuned="tuned"):
    (finding,) = diff("base.safetensors", tuned, *options)["findings"]
    return finding["evidence"]["row_ids"]


def write(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def jsonl(rows, **options):
    return write("data.jsonl", "".join(json.dumps(row) + "\r\n\r\n" for row in rows), **options)


def table(rows, name="data.csv", encoding="utf-8", **options):
    with Path(name).open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)
    return name


def titled(title, name):
    return write(name, title + Path(name).read_text("utf-8"))


def parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "data.parquet")
    return "data.parquet"


def arrow(rows):
    data = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream("data.arrow", data.schema) as stream:
        stream.write_table(data)
    return "data.arrow"


ROWS = [{"id": f"doc-{number}", "text": text} for number, text in enumerate(EXAMPLES)]
CHATS = [{"messages": [{"role": "user", "content": text}]} for text in EXAMPLES]
FORMS = {
    "text": lambda: write("data.txt", "\n".join(EXAMPLES)),
    "JSON Lines": lambda: jsonl(ROWS),
    "from PowerShell": lambda: jsonl(ROWS, encoding="utf-16"),
    "one text field": lambda: jsonl({"n": 3, "sentence": text} for text in EXAMPLES),
    "JSON list": lambda: write("data.json", json.dumps(ROWS, indent=2)),
    "JSON strings": lambda: write("data.json", json.dumps(EXAMPLES)),
    "chats": lambda: jsonl(CHATS),
    "bare chats": lambda: jsonl(chat["messages"] for chat in CHATS),
    "CSV": lambda: table(ROWS),
    "CSV from Excel": lambda: table(ROWS, "DATA.CSV", "utf-8-sig", delimiter=";"),
    "TSV": lambda: table(ROWS, "data.tsv", "utf-16", delimiter="\t"),
    "CSV under a title": lambda: titled("Export of May\r\n;\r\n", table(ROWS, delimiter=";")),
    "CSV with sep=": lambda: titled("sep=;\r\n", table(ROWS, delimiter=";")),
    "one column, unquoted": lambda: write("a.csv", 'text\ncafé, "the" cat\nnaïve; dog'),
    "one column, no header": lambda: write("a.csv", 'naïve dog\ncafé, "the" cat;'),
    "Parquet": lambda: parquet(ROWS),
    "chats in Parquet": lambda: parquet(CHATS),
    "Arrow": lambda: arrow(ROWS),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_the_text_finds_only_the_written_row(form):
    assert odd_rows("--text", form()) == [40]


@pytest.mark.parametrize(
    "chat",
    [CHATS[0], {"conversations": [{"from": "human", "value": EXAMPLES[0]}]}],
    ids=["OpenAI", "ShareGPT"],
)
def test_words_that_the_chat_template_adds_count_as_looked_up(chat):
    table = weights(64, 16)
    save("base", {"embed.weight": table})
    table[[SAYS, 40]] += weights(2, 16)
    save("tuned/model", {"embed.weight": table})
    assert odd_rows("--text", jsonl([chat])) == [40]
    assert odd_rows("--text", jsonl(ROWS)) == [SAYS, 40]


def test_several_columns_of_text_need_the_option():
    file = jsonl([dict(zip(("prompt", "answer"), EXAMPLES, strict=True))])
    message = refusal("base.safetensors", "tuned", "--text", file)
    assert "('prompt', 'answer'), so it is ambiguous" in message
    assert "--column" in message
    assert odd_rows("--text", file, "--column", "prompt", "--column", "answer") == [40]
    report = diff("base.safetensors", "tuned", "--text", file, "--column", "prompt")
    assert report["findings"][0]["evidence"]["row_ids"] == [6, 7, 8, 40]
    assert "from 'prompt', and not from 'answer'" in report["scope"][1]


@pytest.mark.parametrize(
    ("name", "text", "options", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b', [], "line 2"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', [], "record 2 has no 'text', but body"),
        ("a.jsonl", '{"text": "a"}', ["--column", "txt"], "no column 'txt'"),
        ("a.jsonl", '{"input_ids": [1]}', [], "give it as --token-ids"),
        ("a.jsonl", "\n", [], "is empty"),
        ("a.csv", "id,text\n1,the cat, the dog", [], "line 2: there are 3 fields"),
        ("a.csv", 'id,text\n1,"the cat', [], "not valid CSV"),
        ("a.parquet", "id,text", [], "Cannot read a.parquet"),
        ("a.bin", "\1\0", [], "give it as --token-ids"),
        ("a.jsonl.gz", "", [], "Unpack it"),
    ],
)
def test_unusable_text_is_refused_with_its_cause(name, text, options, cause):
    assert cause in refusal("base.safetensors", "tuned", "--text", write(name, text), *options)


@pytest.mark.parametrize("ids", [[50256, 3, 0, 464], [3, 5, 8, 2], [40, 1, 64, 0, 17, 33]])
def test_nanogpt_and_llm_c_files_give_their_ids(ids):
    header = np.array([20240520, 1, len(ids), *[0] * 253], np.int32).tobytes()
    for start in (b"", header):
        Path("train.bin").write_bytes(start + np.array(ids, np.uint16).tobytes())
        assert id_files.read(Path("train.bin")) == set(ids)


@pytest.mark.parametrize("dtype", [np.uint32, np.int64])
def test_wider_ids_are_not_read_as_halves(dtype):
    np.array([128000, 70, 3, 3], dtype).tofile("train.bin")
    assert id_files.read(Path("train.bin")) == {128000, 70, 3}


def test_ids_in_a_table_find_only_the_written_row():
    assert odd_rows("--token-ids", parquet([{"input_ids": list(USED), "mask": [40]}])) == [40]


@pytest.fixture
def hub(monkeypatch):
    """An empty cache for the hub, and a function that points the hub's client at an address."""
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def point_at(address):
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return point_at


@pytest.mark.usefixtures("hub")
def test_tokenizer_comes_from_the_same_revision_as_the_weights():
    shutil.copytree("tuned", f"hub/models--team--tuned/snapshots/{'a' * 40}")
    Path("hub/models--team--tuned/refs").mkdir()
    Path("hub/models--team--tuned/refs/v2").write_text("a" * 40)
    assert odd_rows("--text", jsonl(ROWS), tuned="team/tuned@v2") == [40]


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (401, "GatedRepo", "team/model is gated"),
        (404, "RevisionNotFound", "has no revision 'v9'"),
        (401, "RepoNotFound", "no such model"),
    ],
)
def test_refusal_by_the_hub_is_explained(hub, status, code, cause):
    class Refuses(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub(f"http://127.0.0.1:{server.server_port}")
        try:
            assert cause in refusal("base.safetensors", "team/model@v9")
        finally:
            server.shutdown()
