"""Files as people save them give the right tokens, or a message with the file and line."""

import bz2
import gzip
import json
import lzma
import os
import signal
import subprocess
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from fp8lightning.app.configs import compose
from fp8lightning.app.data import cache, readers, tokenizing
from fp8lightning.app.data.cache import load_corpus
from fp8lightning.app.data.source import Source
from fp8lightning.app.errors import UserError
from fp8lightning.app.tokenizer import byte_tokenizer, load_tokenizer
from tests.app.program import command, corpus, downloaded, sentences, write_records, write_text

END = 256
DOCUMENTS = ["first café\nof two lines", "東京 second", "third"]
TOKENS = [token for text in DOCUMENTS for token in (*text.encode(), END)]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
ARRAY = json.dumps([{"text": text} for text in DOCUMENTS], indent=1) + "\n"


def tokens_of(name, content, *overrides):
    Path(name).write_bytes(content)
    return corpus(f"data.path={name}", *overrides).tokens.tolist()


def as_parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


SAVED_FORMS = {
    "clean": lambda text: text.encode(),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "joined files with marks": lambda text: b"".join(x.encode("utf-8-sig") for x in text.splitlines(True)),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no final newline": lambda text: text[:-1].encode(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_give_the_clean_tokens(form):
    text = "first café\n  indented 東京\nlast\n"
    expected = text.replace("\n", "\n \t\n\n", 2) if form == "blank lines" else text
    assert tokens_of("a.TXT", SAVED_FORMS[form](text)) == [*expected.encode(), END]
    assert tokens_of("a.csv", SAVED_FORMS[form]("text\nfirst\n東京\n")) == [
        *b"first",
        END,
        *"東京".encode(),
        END,
    ]
    assert tokens_of("a.json", SAVED_FORMS[form](ARRAY)) == TOKENS
    assert tokens_of("a.JSONL", SAVED_FORMS[form](LINES)) == TOKENS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", gzip.compress(LINES[:20].encode()) + gzip.compress(LINES[20:].encode())),
        ("A.JSON.GZ", gzip.compress(LINES.encode())),
        ("a.jsonl.bz2", bz2.compress(LINES.encode())),
        ("a.ndjson.xz", lzma.compress(LINES.encode())),
        ("a.jsonl.zst", pyarrow.compress(LINES.encode(), "zstd", asbytes=True)),
        ("a.json.gz", gzip.compress(ARRAY.encode())),
        *(
            (name, LINES.encode())
            for name in ("a.jsonlines", "a.jl", "a.jsonl.00", "wiki_00", "a.txt", "a.bak")
        ),
        (
            "a.csv",
            'Our texts\n\nid;Text \n1;"first café\nof two lines"\n;\n2;東京 second\n3;third;\n'.encode(),
        ),
        ("b.csv", 'id, text\n1, "first café\nof two lines"\n2, 東京 second\n3, third'.encode()),
        ("array.txt", json.dumps(json.loads(ARRAY)).encode()),
        ("a.PARQUET", as_parquet(text=DOCUMENTS, other=[1, 2, 3])),
        ("b.parquet", as_parquet(text=[None, DOCUMENTS[0].replace("\n", "\r\n"), " ", *DOCUMENTS[1:]])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_format_gives_the_same_tokens(name, content):
    assert tokens_of(name, content) == TOKENS


def test_options():
    assert tokens_of("a.parquet", as_parquet(body=DOCUMENTS), "data.column=body") == TOKENS
    assert tokens_of("a.jsonl", LINES.encode("utf-16"), "data.encoding=utf-16") == TOKENS
    assert tokens_of("a.txt", b"a\r\n\r\nb", "data.keep_blank_lines=false") == [*b"a\nb\n", END]


def test_prose_keeps_its_paragraphs():
    assert tokens_of("a.txt", b"One.\r\n\r\nTwo.") == [*b"One.\n\nTwo.\n", END]


def test_a_text_file_is_one_document_however_it_is_cut():
    size = readers.PIECE_CHARACTERS
    text = "x" * size + "\n" + "é" * (2 * size + 5) + "\n" + "\n".join(sentences(5000)) + "\n"
    assert tokens_of("a.txt", text.encode()) == [*text.encode(), END]


def test_folders_globs_and_lists():
    Path("d/sub").mkdir(parents=True)
    for name, text in zip(("d/a.jsonl", "d/b [1].JSONL", "d/sub/c.jsonl"), DOCUMENTS, strict=True):
        write_records(name, [{"text": text}])
    for stray in ("d/README.md", "d/._a.jsonl", "d/picture.png"):
        Path(stray).write_text("not data")
    Path("d/sub/up").symlink_to("..")
    for path in ("d", "['d/*.[jJ]*',d/s*/*.jsonl]", "[d/a.jsonl,'d/b [1].JSONL',d/sub,d/../d/a.jsonl]"):
        assert corpus(f"data.path={path}").tokens.tolist() == TOKENS


@pytest.mark.parametrize("name", ["données (1).jsonl", "it's.jsonl", "a=b.jsonl"])
def test_names_that_hydra_would_refuse(name):
    assert tokens_of(name, LINES.encode()) == TOKENS


def test_a_hugging_face_dataset(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    Path("stories").mkdir()
    write_records("stories/train.jsonl", [{"story": text} for text in DOCUMENTS])
    write_records("stories/test.jsonl", [{"story": "held"}])
    options = ["data.name=stories", "data.column=story"]
    assert corpus(*options).tokens.tolist() == TOKENS
    assert corpus(*options, "data.split=test").tokens.tolist() == [*b"held", END]
    assert corpus(*options, "data.split='train[2:]'").tokens.tolist() == [*b"third", END]
    with pytest.raises(UserError, match=r"stories, row 1: no column of a known layout among \['story'\]"):
        corpus("data.name=stories")


def test_datasets_in_memory_get_their_own_tokens(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.IN_MEMORY_MAX_SIZE", 2**20)
    for name in ("one", "two"):
        Path(name).mkdir()
        write_records(f"{name}/train.jsonl", [{"text": name}])
        assert not Source(compose([f"data.name={name}"]).data).listing.files
        assert corpus(f"data.name={name}").tokens.tolist() == [*name.encode(), END]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\n\ncafé\n".encode("cp1252"), r"a.txt, line 3: this is not utf-8.*data.encoding"),
        ("a.txt", "one\n".encode("utf-16"), "a.txt, line 1: this is not utf-8"),
        ("a.txt", "one\n".encode("utf-16-le"), "a.txt, line 1: this is not utf-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", b"[" * 100_000, "a.jsonl, line 1: not JSON"),
        ("a.json", b'[{"text": "a"}, "b"]', "a.json, record 2: a record must be an object"),
        ("a.json", b'\n[{"text": "a"},\n{"text": b}]', "a.json, line 3: not JSON"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"body": "b"}',
            r"line 2: no column of a known layout among \['body'\].*data.column",
        ),
        ("a.jsonl", b'{"text": 5}', "a.jsonl, line 1: expected text and found 5"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl, line 1: .* surrogate"),
        ("a.parquet", as_parquet(body=["a"]), "a.parquet, row 1: no column"),
        ("a.parquet", as_parquet(text=[None, 2]), "a.parquet, row 2: expected text"),
        ("a.parquet", b"not parquet at all", "Cannot read a.parquet"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "Cannot read a.jsonl.gz"),
        ("a.csv", b'text\n"a\nb"\nc, d\n', "a.csv, line 4: 2 cells stand under 1 columns"),
        ("a.csv", b'text\na\n"b\nc\n', "a.csv, line 3: unexpected end of data"),
        ("a.csv", b"text,text\na,b\n", "a.csv, line 1: two columns have the same name"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "a", "response": "b"}', "line 2 is an example.*data.sources"),
        ("a.txt", b"\n\n", "a.txt holds no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_and_leave_no_cache(name, content, message):
    with pytest.raises(UserError, match=message):
        tokens_of(name, content)
    assert not [path for path in Path("cache").glob("*/*") if path.is_dir()]


def test_the_limit_on_a_record():
    limit = readers.MAX_RECORD_CHARACTERS
    line = json.dumps({"text": "x" * (limit - 12)}).encode() + b"\n"
    Path("a.jsonl").write_bytes(line)
    assert len(corpus("data.path=a.jsonl").tokens) == limit - 11
    with pytest.raises(UserError, match="line 2: a record may hold 16,777,216 characters"):
        tokens_of("a.jsonl", b"\n " + line)
    with pytest.raises(UserError, match="row 1: a record may hold"):
        tokens_of("a.parquet", as_parquet(text=["x" * (limit + 1)]))


def test_the_limit_on_a_json_array(monkeypatch):
    monkeypatch.setattr(readers, "MAX_ARRAY_BYTES", 1000)
    for name, save in (("a.json", bytes), ("a.json.gz", gzip.compress)):
        with pytest.raises(UserError, match=r"may hold 1,000 bytes\. Save it as JSON Lines"):
            tokens_of(name, save(json.dumps([{"text": "a"}] * 100).encode()))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M"])
def test_a_long_record_is_tokenized_in_pieces_to_the_same_tokens(name, monkeypatch):
    tokenizer, text = downloaded(name), "\n".join(sentences(300))
    monkeypatch.setattr(tokenizing, "_LONGEST_TEXT", 200)
    encode, lengths = tokenizing._Encoder.encode, []
    monkeypatch.setattr(
        tokenizing._Encoder,
        "encode",
        lambda self, batch: lengths.extend(len(item.text) for item in batch) or encode(self, batch),
    )
    expected = [*tokenizer.encode(text + " end", add_special_tokens=False), tokenizer.eos_token_id]
    for record in ({"text": text + " end"}, {"prompt": text, "response": " end"}):
        found = corpus(write_records("a.jsonl", [record]), f"data.tokenizer={name}")
        assert found.tokens.tolist() == expected and len(found.passages) == 1
    assert found.targets.nonzero()[0].tolist() == [len(expected) - 2, len(expected) - 1]
    assert max(lengths) <= 200


def test_a_hugging_face_tokenizer_gives_its_own_tokens():
    tokenizer = downloaded(name := "HuggingFaceTB/SmolLM2-135M")
    expected = [token for text in DOCUMENTS for token in (*tokenizer.encode(text), tokenizer.eos_token_id)]
    assert tokens_of("a.jsonl", LINES.encode(), f"data.tokenizer={name}") == expected


def test_the_exported_byte_tokenizer_agrees_with_the_cache():
    text = "".join(map(chr, range(1, 600))) + "東京 ."
    assert byte_tokenizer().encode(text) == list(text.encode())
    assert byte_tokenizer().decode(list(text.encode())) == text


def test_the_cache_is_reused_until_a_file_or_the_tokenizer_changes(monkeypatch):
    assert tokens_of("a.txt", b"abab\n") == [*b"abab\n", END]
    with monkeypatch.context() as patch:
        patch.setattr(cache, "Encoder", None)
        assert isinstance(corpus("data.path=a.txt").tokens, np.memmap)

    before = Path("a.txt").stat()
    while Path("a.txt").stat().st_ctime_ns == before.st_ctime_ns:
        Path("a.txt").write_bytes(b"abcd\n")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert corpus("data.path=a.txt").tokens.tolist() == [*b"abcd\n", END]

    tokenizer = byte_tokenizer()
    for added, expected in (("ab", [257, *b"cd\n", END]), ("cd", [257, 258, 10, END])):
        tokenizer.add_tokens([added])
        tokenizer.save_pretrained("mine")
        assert corpus("data.path=a.txt", "data.tokenizer=mine").tokens.tolist() == expected


def test_a_damaged_cache_is_made_again():
    folder = corpus(write_records("a.jsonl", [{"text": text} for text in DOCUMENTS])).folder
    os.truncate(folder / "tokens.bin", 4)
    assert corpus("data.path=a.jsonl").tokens.tolist() == TOKENS


def test_the_cache_survives_a_kill():
    Path("a.jsonl").write_text(LINES * 100_000, encoding="utf-8")
    job = subprocess.Popen(command("data.path=a.jsonl"), start_new_session=True)
    while not any(file.stat().st_size for file in Path("cache").glob("*/.*/tokens.bin")):
        assert job.poll() is None
        time.sleep(0.01)
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    assert np.array_equal(corpus("data.path=a.jsonl").tokens, np.tile(TOKENS, 100_000))
    assert not list(Path("cache").glob("*/.*.partial"))


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr("fp8lightning.app.data.tokenizing._BATCH_CHARACTERS", 2**17)
    peaks = []
    for count in (20_000, 100_000):
        settings = compose([write_text(count=count)])
        tokenizer = load_tokenizer(settings)
        tracemalloc.start()
        load_corpus(Source(settings.data), tokenizer, None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
