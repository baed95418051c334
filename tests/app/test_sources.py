"""Several sources with weights, and the user's own validation files."""

from collections import Counter
from pathlib import Path

import pytest

from fp8lightning.app.configs import compose
from fp8lightning.app.data.mixture import Mixture
from fp8lightning.app.errors import UserError
from fp8lightning.app.preview import preview
from tests.app.program import losses, prepared, run, sentences, write_records, write_text


@pytest.mark.parametrize("weights", [None, [0.7, 0.2, 0.1]])
def test_sources_are_drawn_by_weight_in_whole_epochs_whatever_the_batch_size(weights):
    mixture = Mixture([range(10), range(30), range(60)], weights)
    drawn = Counter(mixture.indices(0, 300, 0).tolist())
    assert drawn == Counter(
        index for start in range(0, 300, 3) for index in mixture.indices(start, start + 3, 0)
    )
    by_source = [[drawn[index] for index in range(*span)] for span in ((0, 10), (10, 40), (40, 100))]
    assert list(map(sum, by_source)) == ([210, 60, 30] if weights else [30, 90, 180])
    assert all(max(counts) - min(counts) <= 1 for counts in by_source)


def test_each_source_has_its_own_validation_loss(capsys):
    write_text("prose.txt")
    for name, seed in (("pairs.jsonl", 0), ("held.jsonl", 1)):
        write_records(name, [{"prompt": "q", "response": text} for text in sentences(20, seed)])
    options = ["+data.sources.prose={path:prose.txt,weight:3}", "+data.sources.pairs.path=pairs.jsonl"]
    options += ["+data.sources.pairs.weight=1", "+data.sources.pairs.validation_path=held.jsonl"]
    result = run("run", *options, "precision=fp32", "optimizer.lr=0")
    assert "pairs: pairs.jsonl, 25.0% of the run's sequences" in capsys.readouterr().out

    alone = {
        "prose": ["data.path=prose.txt"],
        "pairs": ["data.path=pairs.jsonl", "data.validation_path=held.jsonl"],
    }
    expected = {
        name: run(name, *own, "precision=fp32", "optimizer.lr=0")["val_loss"] for name, own in alone.items()
    }
    assert {name: result[f"val_loss/{name}"] for name in alone} == pytest.approx(expected, rel=1e-5)
    assert result["val_loss"] == pytest.approx(0.75 * expected["prose"] + 0.25 * expected["pairs"], rel=1e-5)
    assert losses("run", "val_loss/pairs") == {4: result["val_loss/pairs"]}
    with pytest.raises(UserError, match=r"data\.sources\.pairs\.weight: was 1, now 2"):
        run("run", *options, "precision=fp32", "optimizer.lr=0", "+data.sources.pairs.weight=2")


def test_own_validation_files_are_used_whole_and_never_trained_on():
    Path("d").mkdir()
    records = [{"prompt": "q", "response": text} for text in sentences(30)]
    write_records("d/a.jsonl", records[:21])
    write_records("d/mine.jsonl", records[20:])
    options = ["data.path=d", "data.validation_path=d/mine.jsonl"]
    data = prepared(*options)
    assert (len(data.training), len(data.validation)) == (21, 10)
    assert "1 training records are copies of them" in preview(compose(options), 0)
    with pytest.raises(UserError, match="is both training and validation data"):
        prepared("data.path=d/mine.jsonl", "data.validation_path=d/mine.jsonl")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+data.sources.a={path:x,wieght:1}", "data.sources.a.wieght is not a setting. Did you mean weight"),
        (
            "+data.sources.a={path:x,weight:1} +data.sources.b.path=y",
            "every entry of data.sources, or to none",
        ),
        ("+data.sources.a={path:x,weight:0}", "data.sources.a.weight must be a number above 0"),
        ("+data.sources.a.weight=1", "give data.sources.a.path"),
        ("+data.sources.a=x", "data.sources.a needs settings"),
        ("+data.sources.a.path=x data.path=y", "each source has its own path"),
        ("data.path=x data.validation_split=test", "goes with data.name"),
    ],
)
def test_wrong_sources_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        compose(overrides.split())
