"""Stands in for a tokenizers.Tokenizer, which takes the library up to a second to build from a large vocabulary.

Decoding needs only the list of pieces. A text can only become pieces that occur in it, so the first few short texts
are each encoded by a small tokenizer with just those pieces and their merges. It gives the whole one's ids.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models

from forerun.errors import ForerunError, first_line
from forerun.models.gguf.merges import Merges, Pair

# Beyond any of these limits, it is quicker to build the whole tokenizer.
FEWEST_PIECES = 2**12
MOST_SMALL_TOKENIZERS = 16
_MOST_CHARACTERS = 2**16
_MOST_LOOKUPS = 2**20

_BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]  # SentencePiece's, for characters that it lacks


class Pipeline(NamedTuple):
    """A tokenizer without its vocabulary. The steps are the library's."""

    merges: Merges
    bpe_options: Mapping[str, Any]
    normalizer: Any
    pre_tokenizer: Any
    decoder: Any
    adds_start: bool  # unless the file says otherwise


@contextmanager
def damage_errors() -> Iterator[None]:
    try:
        yield
    except ForerunError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise ForerunError(
            f"the GGUF file's tokenizer is missing or damaged ({first_line(error)}): download it again"
        ) from None


class LazyCodec:
    def __init__(
        self,
        pieces: Sequence[str],
        ids: dict[str, int],
        added: dict[int, AddedToken],
        pipeline: Pipeline,
        post_processor: Any,
    ) -> None:
        self.decoder = pipeline.decoder
        self._pieces = pieces
        self._ids = ids
        self._added = added
        self._special = {token.content for token in added.values() if token.special}
        self._pipeline = pipeline
        self._post_processor = post_processor
        self._whole: Tokenizer | None = None
        self._small_tokenizers = 0
        if len(pieces) < FEWEST_PIECES:
            self.whole()

    def whole(self) -> Tokenizer:
        if self._whole is None:
            with damage_errors():
                self._whole = self._assemble(self._ids, self._pipeline.merges.every(), list(self._added.values()))
        return self._whole

    def for_texts(self, texts: Sequence[str]) -> Tokenizer:
        """A tokenizer that encodes these texts as the whole one does. It may be wrong for any other."""
        is_early = self._whole is None and self._small_tokenizers < MOST_SMALL_TOKENIZERS
        if not is_early or sum(map(len, texts)) > _MOST_CHARACTERS:
            return self.whole()
        joined = "".join(texts)
        added = [token for token in self._added.values() if token.content in joined]
        words = self._words(texts, added)
        if sum(len(word) * min(len(word), self._longest_piece) for word in words) > _MOST_LOOKUPS:
            return self.whole()
        self._small_tokenizers += 1
        pieces = {piece for word in words for piece in self._pieces_in(word)}
        pieces.update(token.content for token in added)
        fallbacks = (*_BYTE_PIECES, self._pipeline.bpe_options.get("unk_token"))
        pieces.update(piece for piece in fallbacks if piece in self._ids)
        return self._assemble(
            {piece: self._ids[piece] for piece in pieces}, self._pipeline.merges.making(pieces), added
        )

    def _words(self, texts: Sequence[str], added: list[AddedToken]) -> set[str]:
        """What the library hands to BPE. It cuts at the added tokens, then normalizes and cuts each part."""
        cutter = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
        cutter.add_tokens(added)
        parts = [text[start:end] for text in texts for start, end in cutter.encode(text).offsets]
        if self._pipeline.normalizer is not None:
            parts = [self._pipeline.normalizer.normalize_str(part) for part in parts]
        if self._pipeline.pre_tokenizer is not None:
            parts = [word for part in parts for word, _ in self._pipeline.pre_tokenizer.pre_tokenize_str(part)]
        return set(parts)

    def _pieces_in(self, word: str) -> Iterator[str]:
        for length in range(1, min(len(word), self._longest_piece) + 1):
            stretches = [word[start : start + length] for start in range(len(word) - length + 1)]
            yield from filter(self._ids.__contains__, stretches)

    @cached_property
    def _longest_piece(self) -> int:
        return max(map(len, self._pieces))

    def _assemble(self, ids: dict[str, int], merges: list[Pair], added: list[AddedToken]) -> Tokenizer:
        codec = Tokenizer(models.BPE(ids, merges, **self._pipeline.bpe_options))
        codec.normalizer = self._pipeline.normalizer
        codec.pre_tokenizer = self._pipeline.pre_tokenizer
        codec.post_processor = self._post_processor
        codec.decoder = self.decoder
        codec.add_tokens(added)
        return codec

    # The rest are the methods of tokenizers.Tokenizer that need no merges.

    def token_to_id(self, piece: str) -> int | None:
        return self._ids.get(piece)

    def id_to_token(self, token: int) -> str | None:
        return self._pieces[token] if 0 <= token < len(self._pieces) else None

    def get_vocab(self) -> Mapping[str, int]:
        return self._ids

    def get_vocab_size(self) -> int:
        return len(self._pieces)

    def get_added_tokens_decoder(self) -> Mapping[int, AddedToken]:
        return self._added

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        pieces = [piece for piece in map(self.id_to_token, tokens) if piece]
        if skip_special_tokens:
            pieces = [piece for piece in pieces if piece not in self._special]
        if not isinstance(self.decoder, decoders.ByteLevel):
            return str(self.decoder.decode(pieces))
        # An added token is stored as plain text, so its accented letters do not stand for bytes.
        runs = itertools.groupby(pieces, key=lambda piece: self._ids[piece] in self._added)
        return "".join("".join(run) if is_added else self.decoder.decode(list(run)) for is_added, run in runs)
