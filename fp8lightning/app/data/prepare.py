"""All that a run needs to know of its data, in one call."""

from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from fp8lightning.app.data.cache import load_corpus
from fp8lightning.app.data.split import Sequences, describe_cuts, split
from fp8lightning.app.errors import require
from fp8lightning.app.settings import Settings
from fp8lightning.app.tokenizer import tokenizer_digest


@dataclass
class Data:
    training: Sequences
    validation: Sequences
    digests: dict[str, str]  # by the name of what a change in each means
    notice: str | None


def prepare_data(settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> Data:
    corpus = load_corpus(settings.data, tokenizer)
    vocabulary = config.get_text_config().vocab_size
    require(
        corpus.largest_token < vocabulary,
        f"The data holds token {corpus.largest_token}, and the model has {vocabulary} tokens. "
        "Give the model's own data.tokenizer.",
    )
    notice = describe_cuts(corpus, settings.data.seq_len)
    digests = {
        "data.tokenizer": tokenizer_digest(tokenizer),
        "the tokens of data.path or data.name": corpus.digest,
    }
    return Data(*split(corpus, settings.data, settings.validation.tokens), digests, notice)
