"""Tokenizes a text in which only some of the control tokens are meant as tokens, and the others as their letters."""

import secrets
from collections.abc import Collection, Sequence

import tokenizers

from forerun.models.control_tokens import unescape


class TextEncoder:
    """The model's tokenizer, with each control token under a name that no text can guess.

    Tokenizing the pieces one by one would not do: SentencePiece puts a space before a text's first piece alone, and
    some tokens swallow the spaces beside them.
    """

    def __init__(self, codec: tokenizers.Tokenizer, control: Collection[str]) -> None:
        self._codec = tokenizers.Tokenizer(codec.model)  # shares the vocabulary and merges
        self._codec.normalizer = codec.normalizer
        self._codec.pre_tokenizer = codec.pre_tokenizer
        secret = secrets.token_hex(16)
        self._aliases: dict[str, str] = {}
        self._control: dict[int, str] = {}
        renamed = {}
        for token, added in codec.get_added_tokens_decoder().items():
            if added.content not in control:
                renamed[token] = added
                continue
            alias = f"\0{secret}{token}\0"
            self._aliases[added.content] = alias
            self._control[token] = added.content
            renamed[token] = tokenizers.AddedToken(alias, lstrip=added.lstrip, rstrip=added.rstrip, normalized=False)
        self._codec.add_tokens(list(renamed.values()))
        self._model_ids = {self._codec.token_to_id(added.content): token for token, added in renamed.items()}

    def encode(self, pieces: Sequence[str]) -> list[int]:
        """`pieces` are as ControlTokens.split gives them."""
        text = "".join(self._aliases[piece] if at % 2 else unescape(piece) for at, piece in enumerate(pieces))
        (encoding,) = self._codec.encode_batch([text], add_special_tokens=False)
        tokens = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._model_ids:
                tokens.append(self._model_ids[token])
            elif token in self._control and end - start > 1 and self._is_spelt(token, text[start:end]):
                # The vocabulary itself has the token, as T5's has </s>.
                tokens += [part.id for letter in self._control[token] for part in self._codec.model.tokenize(letter)]
            else:
                tokens.append(token)
        return tokens

    def _is_spelt(self, token: int, text: str) -> bool:
        """As opposed to the unknown token, where it stands for characters that the vocabulary lacks."""
        normalizer = self._codec.normalizer
        return self._control[token] in (normalizer.normalize_str(text) if normalizer else text)
