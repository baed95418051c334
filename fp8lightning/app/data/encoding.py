"""Turning a source's records into tokens, and keeping count of what became of them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from transformers import PreTrainedTokenizerBase

from fp8lightning.app.data.layouts import Pair, Passage
from fp8lightning.app.data.messages import Chat
from fp8lightning.app.data.readers import Document, Record
from fp8lightning.app.data.source import Progress, Source
from fp8lightning.app.data.templates import Template
from fp8lightning.app.data.tokenizing import Text, tokenize
from fp8lightning.app.errors import UserError, as_user_error
from fp8lightning.app.tokenizer import plain_template, starts_with_bos

_NAMES_KEPT = 20
# A special token that ends fewer of the tokenized replies than this is where some were cut.
_LEAST_STOP_SHARE = 0.05


@dataclass
class Tally:
    records: int = 0
    blank: int = 0
    empty_replies: int = 0
    skipped: int = 0
    first_skipped: str | None = None  # with its reason
    unused: dict[str, int] = field(default_factory=dict)  # how many records have each column or field
    has_chats: bool = False
    stop_tokens: list[int] = field(default_factory=list)


class Encoder:
    def __init__(self, source: Source, tokenizer: PreTrainedTokenizerBase) -> None:
        self.source, self.tokenizer, self.tally = source, tokenizer, Tally()
        self.largest_token = max(tokenizer.get_vocab().values())
        self._bos = (tokenizer.bos_token_id,) if starts_with_bos(tokenizer) else ()
        self._eos = (tokenizer.eos_token_id,)
        self._has_template = bool(tokenizer.chat_template)
        self._templates: dict[bool, Template] = {}  # a tokenizer may have another for chats with tools
        self._special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._endings: Counter[int | None] = Counter()  # of tokenized replies; None: no special token
        self._first: tuple[bool, str] | None = None  # whether the first record is an example, and its place

    def passages(self, advance: Progress) -> Iterator[Passage]:
        """The tally is complete after the last."""
        yield from tokenize(self.items(advance), self.tokenizer)
        templates = self._templates.values()
        fields = sum((template.unused for template in templates), Counter[str]())
        unused = self.source.layouts.unused + Counter({f"a message's {key}": n for key, n in fields.items()})
        self.tally.unused = dict(unused.most_common(_NAMES_KEPT))
        self.tally.has_chats = bool(templates)
        written = [stop for template in templates for stop in template.stops]
        least = _LEAST_STOP_SHARE * self._endings.total()
        stops = {token for token, count in self._endings.items() if token is not None and count >= least}
        self.tally.stop_tokens = sorted(stops.union(self.tokenizer.convert_tokens_to_ids(written)))  # type: ignore[arg-type]

    def items(self, advance: Progress) -> Iterator[Text | Passage]:
        for record in self.source.records(advance):
            self.tally.records += not (isinstance(record, Document) and record.before)
            try:
                items = self._render(record)
            except UserError as error:
                message = f"{record.where}: {error}"
                if not self.source.settings.skip_bad_records:
                    raise UserError(message) from error.__cause__
                self.tally.skipped += 1
                self.tally.first_skipped = self.tally.first_skipped or message
                continue
            if items:
                self._require_one_kind(items[0], record.where)
            yield from items

    def _require_one_kind(self, item: Text | Passage, where: str) -> None:
        is_example = (item.spans if isinstance(item, Text) else item.targets) is not None
        self._first = self._first or (is_example, where)
        if self._first[0] != is_example:
            example, document = (where, self._first[1]) if is_example else (self._first[1], where)
            raise UserError(
                f"{example} is an example, and {document} is a document. To train on both, "
                "give each kind its own entry in data.sources."
            )

    def _render(self, record: Record | Document) -> list[Text] | list[Passage]:
        if isinstance(record, Document) and self.source.settings.wants_examples:
            raise UserError(
                f"this is plain text, and data={self.source.settings.format} needs examples. "
                "To train on all of the text, give data=text."
            )
        item = record if isinstance(record, Document) else self.source.layouts.read(record)
        if isinstance(item, Passage):
            return self._checked(item)
        texts = self._document(item) if isinstance(item, Document) else self._examples(item)
        try:
            for text in texts:
                text.text.encode()
        except UnicodeEncodeError:
            raise UserError("the text holds half of a surrogate pair. Repair or remove it.") from None
        return texts

    def _checked(self, passage: Passage) -> list[Passage]:
        if not len(passage.tokens):
            self.tally.blank += 1
            return []
        for token in (passage.tokens.min(), passage.tokens.max()):
            if not 0 <= token <= self.largest_token:
                raise UserError(
                    f"the tokenizer has no token {token}. Name the one that made this data in data.tokenizer."
                )
        if passage.targets is not None:
            for last in np.flatnonzero(passage.targets & ~np.append(passage.targets[1:], False)):
                ending = passage.tokens[max(0, last - 1) : last + 1].tolist()  # a newline may follow the stop
                self._endings[next(filter(self._special.__contains__, reversed(ending)), None)] += 1
        return [passage]

    def _document(self, piece: Document) -> list[Text]:
        if piece.last and not piece.before and not piece.text.strip():
            self.tally.blank += 1
            return []
        opening, ending = () if piece.before else self._bos, self._eos if piece.last else ()
        return [Text(piece.text, None, piece.before, opening, ending)]

    def _examples(self, item: Pair | Chat) -> list[Text]:
        if isinstance(item, Pair):
            if not self._has_template:
                self.tally.empty_replies += not item.response.strip()
                text = item.prompt + item.response
                return [Text(text, [(len(item.prompt), len(text))], "", self._bos, self._eos)]
            item = Chat(
                [{"role": "user", "content": item.prompt}, {"role": "assistant", "content": item.response}]
            )
        examples = self._template(item.variables.get("tools")).examples(item)
        for message in item.messages:
            if message["role"] == "assistant" and "tool_calls" not in message and message.get("weight", 1):
                self.tally.empty_replies += not message["content"].strip()
        return [Text(example.text, example.spans) for example in examples]

    def _template(self, tools: list[dict[str, object]] | None) -> Template:
        if bool(tools) not in self._templates:
            tokenizer = self.tokenizer
            with as_user_error("the chat template cannot be used", "Choose another data.chat_template."):
                source = tokenizer.get_chat_template(None, tools) if self._has_template else None
                self._templates[bool(tools)] = Template(tokenizer, source or plain_template(tokenizer))
        return self._templates[bool(tools)]
