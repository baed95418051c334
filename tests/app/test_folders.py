"""A folder trains on its data alone, and lists what it left out."""

import gzip
from pathlib import Path

import pytest

from fp8lightning.app.configs import compose
from fp8lightning.app.errors import UserError
from fp8lightning.app.preview import preview
from fp8lightning.app.tokenizer import byte_tokenizer
from tests.app.program import corpus, run, write_text

TEXT, CHAT = '{"text": "data"}\n', '{"prompt": "da", "response": "ta"}\n'


def folder(files):
    for name, content in files.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(content)


@pytest.mark.parametrize(
    ("data", "others"),
    [
        ({"train.csv": "text\ndata\n"}, ["README.md"]),
        ({"AA/wiki_00": "data", "AA/wiki_01": "data", "blood-test.txt": "data"}, ["README.md", "LICENSE"]),
        (
            {"train.jsonl": TEXT},
            ["LICENSE.txt", "dataset_info.json", "test.jsonl", "load.py", "mine_val.jsonl"],
        ),
        ({"a.jsonl.00": TEXT, "a.jsonl.01": TEXT}, ["test-00000-of-00001.jsonl", "validation/a.jsonl"]),
        ({"chats.jsonl": CHAT}, ["notes.txt"]),
        ({"book.txt": "data"}, ["index.csv", "meta.json"]),
        ({"test.jsonl": TEXT}, ["README.md"]),
    ],
)
def test_a_folder_gives_its_data_alone(data, others):
    folder(
        data | {name: '{"text": "no"}\n' if "jsonl" in name else '{"title": "no"}\nno\n' for name in others}
    )
    text = byte_tokenizer().decode(corpus("data.path=d").tokens.tolist())
    assert text.replace("\n", "") == "data<|endoftext|>" * len(data)
    report = preview(compose(["data.path=d", "validation.tokens=0", "data.seq_len=4"]), 0)
    listed = "".join(line for line in report.splitlines() if line.startswith("  left out"))
    assert [name for name in [*others, *data] if f"d/{name}" in listed] == others


def test_a_file_that_is_named_is_read_whatever_its_name():
    folder({"a.jsonl": TEXT, "test.jsonl": TEXT, "README.md": "data"})
    assert len(corpus("data.path=[d,d/test.jsonl,d/README.md]").passages) == 3
    assert len(corpus("data.path=d/*").passages) == 2


@pytest.mark.parametrize("path", ["d", "d/x*"])
def test_a_file_beside_its_compressed_copy_is_refused(path):
    folder({"x.jsonl": TEXT})
    Path("d/x.jsonl.gz").write_bytes(gzip.compress(TEXT.encode()))
    with pytest.raises(UserError, match=r"d/x.jsonl and d/x.jsonl.gz look like copies"):
        corpus(f"data.path={path}")


def test_a_run_does_not_read_what_runs_have_written():
    write_text()
    before = corpus("data.path=.").digest
    run("outputs/first", "data.path=.", "export=true", "logger=csv", "trainer.max_steps=1")
    assert corpus("data.path=.").digest == before
    assert run("outputs/first", "data.path=.", "trainer.max_steps=2")["steps"] == 2
