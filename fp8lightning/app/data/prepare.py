"""All that a run needs to know of its data, in one call."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from fp8lightning.app.data.cache import Corpus, load_corpus
from fp8lightning.app.data.mixture import Mixture
from fp8lightning.app.data.released import advice, released_corpus, restore_template
from fp8lightning.app.data.source import Source
from fp8lightning.app.data.split import Sequences, all_of, split
from fp8lightning.app.errors import require
from fp8lightning.app.run_folder import TOKENS_DIGEST
from fp8lightning.app.settings import Settings, SourceSettings
from fp8lightning.app.tokenizer import plain_template, tokenizer_digest


@dataclass
class Part:
    """One source, ready to train on."""

    name: str  # in data.sources; empty if there are none
    settings: SourceSettings
    corpus: Corpus
    training: Sequences
    validation: Sequences
    validation_corpus: Corpus | None  # the user's own
    left_out: dict[Path, str]


@dataclass
class Data:
    training: Mixture
    parts: list[Part] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)  # by the name of what a change in each means
    # What the export needs, to be prompted and to stop as the model was taught.
    generation: dict[str, Any] = field(default_factory=dict)

    @property
    def validation(self) -> Sequences:
        return Mixture([part.validation for part in self.validated])

    @property
    def validated(self) -> list[Part]:
        return [part for part in self.parts if len(part.validation)]

    @property
    def validation_weights(self) -> dict[str, float]:
        pairs = zip(self.parts, self.training.weights, strict=True)
        return {part.name: float(weight) for part, weight in pairs if len(part.validation)}


def prepare_data(
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    released: dict[str, Any] | None = None,
) -> Data:
    """`released` is what the run's folder says of its data, if 0.1 or 0.2 started it."""
    if released:
        restore_template(tokenizer, released)
    sources = settings.data.each_source()
    parts = [_prepare(name, source, settings, tokenizer, released) for name, source in sources.items()]
    digests = {"data.tokenizer": tokenizer_digest(tokenizer)}
    corpora = []
    for part in parts:
        key = f"data.sources.{part.name}" if part.name else "data"
        digests[f"the tokens of {key}" if part.name else TOKENS_DIGEST] = part.corpus.digest
        corpora.append(part.corpus)
        if part.validation_corpus:
            digests[f"the validation tokens of {key}"] = part.validation_corpus.digest
            corpora.append(part.validation_corpus)
    largest, vocabulary = max(c.largest_token for c in corpora), config.get_text_config().vocab_size
    require(
        largest < vocabulary,
        f"The data holds token {largest}, and the model has {vocabulary} tokens. "
        "Give the model's own data.tokenizer.",
    )
    tallies = [part.corpus.tally for part in parts if part.corpus.tally]
    has_chats = any(tally.has_chats for tally in tallies)
    generation = {
        "chat_template": tokenizer.chat_template or (plain_template(tokenizer) if has_chats else None),
        "stop_tokens": sorted({token for tally in tallies for token in tally.stop_tokens}),
    }
    weights = [source.weight for source in sources.values() if source.weight is not None]
    return Data(Mixture([part.training for part in parts], weights), parts, digests, generation)


def _prepare(
    name: str,
    source: SourceSettings,
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase,
    released: dict[str, Any] | None,
) -> Part:
    data, key = settings.data, f"data.sources.{name}" if name else "data"
    own = source.own_validation()
    held_out = Source(own, f"{key}.validation_path") if own else None
    corpus, left_out = released_corpus(data, released) if released else None, {}
    if corpus is None:
        records = Source(source, f"{key}.path", held_out.listing if held_out else None)
        corpus, left_out = load_corpus(records, tokenizer, data.cache_dir), records.listing.left_out
        if released:
            require(corpus.digest == released["digest"], advice(released))
    tokens = 0 if held_out else settings.validation.tokens
    training, validation = split(corpus, source.label, data.seq_len, tokens)
    validation_corpus = None
    if held_out and settings.validation.tokens:
        validation_corpus = load_corpus(held_out, tokenizer, data.cache_dir)
        validation = all_of(validation_corpus, data.seq_len)
    return Part(name, source, corpus, training, validation, validation_corpus, left_out)
