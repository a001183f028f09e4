"""Builds a GGUF file's tokenizer for the tokenizers library, by llama.cpp's rules."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

from forerun.errors import ForerunError
from forerun.models.gguf.lazy_codec import LazyCodec, Pipeline, damage_errors
from forerun.models.gguf.merges import ListedMerges, ScoredMerges
from forerun.models.gguf.pre_tokenizers import find_pre_tokenizer
from forerun.models.gguf.special_tokens import NORMAL, TEMPLATE_ROLES, UNKNOWN, added_tokens, end_tokens, tokens_by_role

log = logging.getLogger("forerun")

SPACE_MARK = "\u2581"  # how SentencePiece writes a space

# Keys under tokenizer.ggml. Any other might change the ids, and is refused.
_APPLIED_KEYS = (
    *("model", "pre", "tokens", "token_type", "scores", "merges"),
    *("add_bos_token", "add_eos_token", "add_space_prefix", "eos_token_ids"),
    "suppress_tokens",  # by the sampler
)
_HARMLESS_KEYS = (  # llama.cpp reads them only for other kinds of tokenizer, or not at all
    *("token_type_count", "remove_extra_whitespaces", "precompiled_charsmap", "added_tokens"),
    *("normalizer.lowercase", "normalizer.strip_accents"),
)
_KEY_OF_A_ROLE = re.compile(r"\w+_token_id|add_\w+_token")


def build_tokenizer(metadata: Mapping[str, Any]) -> tuple[LazyCodec, dict[str, Any], list[int]]:
    """With the settings of a tokenizer_config.json, and the end tokens."""
    with damage_errors():
        return _build(metadata)


def _build(metadata: Mapping[str, Any]) -> tuple[LazyCodec, dict[str, Any], list[int]]:
    fields = _tokenizer_fields(metadata)
    pieces: list[str] = _array(fields, "tokens", str)
    if not pieces:
        raise ValueError("it has no tokens")
    kinds = _one_for_each_token(fields, "token_type", default=NORMAL)
    ids = dict(zip(reversed(pieces), reversed(range(len(pieces))), strict=True))  # of equal pieces, the first counts

    if fields["model"] == "llama":
        pipeline = _sentence_pieces(fields, ids, kinds)
    elif _is_gemma4(fields):
        pipeline = _gemma4(fields, ids)
    else:
        pipeline = _byte_level(fields, ids)
    roles = tokens_by_role(fields, ids, kinds)
    ends = end_tokens(fields, ids, kinds, roles)
    added = added_tokens(metadata, pieces, ids, kinds)
    codec = LazyCodec(pieces, ids, added, pipeline, _post_processor(fields, roles, pipeline.adds_start))

    templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    settings = {
        **{name: pieces[roles[role]] for role, name in TEMPLATE_ROLES.items() if role in roles},
        "chat_template": {name: metadata.get(key) for name, key in templates.items()},
        "start_every_chat": True,
    }
    return codec, settings, ends


def _tokenizer_fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    fields = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    if fields["model"] not in ("gpt2", "llama", "gemma4"):
        raise ForerunError(f"a tokenizer of the kind {fields['model']!r:.40} is not supported: choose another model")
    for key in fields:
        if key not in (*_APPLIED_KEYS, *_HARMLESS_KEYS) and not _KEY_OF_A_ROLE.fullmatch(key):
            raise ForerunError(f"{prefix}{key:.60} is not supported: choose another model")
    return fields


def _array(fields: Mapping[str, Any], key: str, kind: type | tuple[type, ...]) -> list[Any]:
    """A GGUF array has one type, so its first item speaks for all."""
    items = fields.get(key, [])
    if not isinstance(items, list) or (items and not isinstance(items[0], kind)):
        raise ValueError(f"{key} has the wrong type")
    return items


def _one_for_each_token(fields: Mapping[str, Any], key: str, default: float) -> list[Any]:
    """A list of numbers that the caller may change."""
    count = len(fields["tokens"])
    numbers = list(_array(fields, key, (int, float))) or [default] * count
    if len(numbers) != count:
        raise ValueError(f"tokens and {key} must be lists of one length")
    return numbers


def _is_gemma4(fields: Mapping[str, Any]) -> bool:
    return "gemma4" in (fields["model"], fields.get("pre"))


def _post_processor(fields: Mapping[str, Any], roles: Mapping[str, int], adds_start: bool) -> processors.PostProcessor:
    """Puts the start and end tokens around a raw prompt."""
    adds = {"bos": fields.get("add_bos_token", adds_start), "eos": fields.get("add_eos_token", False)}
    if _is_gemma4(fields):
        adds["bos"] = True  # the first files said otherwise by mistake
    wanted = [role for role in adds if adds[role] and role in roles]
    special = [{"id": role, "ids": [roles[role]], "tokens": [fields["tokens"][roles[role]]]} for role in wanted]
    form = [part for part in ("bos", "$A", "eos") if part == "$A" or part in wanted]
    return processors.TemplateProcessing(single=form, special_tokens=special)


def _byte_level(fields: Mapping[str, Any], ids: Mapping[str, int]) -> Pipeline:
    if not fields.get("pre"):
        log.warning("the GGUF file names no pre-tokenizer, which may make answers worse: choose a newer file")
    rules = find_pre_tokenizer(fields.get("pre") or "default")
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    return Pipeline(
        merges=ListedMerges(_array(fields, "merges", str), ids),
        bpe_options={"ignore_merges": rules.whole_words},
        normalizer=normalizers.NFC() if rules.composes else None,
        pre_tokenizer=pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)]),
        decoder=decoders.ByteLevel(),
        adds_start=rules.adds_start,
    )


def _gemma4(fields: Mapping[str, Any], ids: Mapping[str, int]) -> Pipeline:
    """It spells pieces as SentencePiece does, but lists its merges."""
    return Pipeline(
        merges=ListedMerges(_array(fields, "merges", str), ids),
        bpe_options={"byte_fallback": True},
        normalizer=normalizers.Replace(" ", SPACE_MARK),
        pre_tokenizer=pre_tokenizers.Split(Regex(r"\n+"), "isolated"),
        decoder=sentencepiece_decoder(prefixed=False),
        adds_start=True,
    )


def _sentence_pieces(fields: Mapping[str, Any], ids: Mapping[str, int], kinds: Sequence[int]) -> Pipeline:
    scores = _one_for_each_token(fields, "scores", default=0.0)
    not_normal = {token for token, kind in enumerate(kinds) if kind != NORMAL}
    unknown = [fields["tokens"][token] for token in sorted(not_normal) if kinds[token] == UNKNOWN]
    prefixed = bool(fields.get("add_space_prefix", True))
    prefix = [normalizers.Prepend(SPACE_MARK)] if prefixed else []
    return Pipeline(
        merges=ScoredMerges(scores, ids, never_made=not_normal),
        bpe_options={"unk_token": unknown[0] if unknown else None, "fuse_unk": True, "byte_fallback": True},
        normalizer=normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)]),
        pre_tokenizer=None,
        decoder=sentencepiece_decoder(prefixed),
        adds_start=True,
    )


def sentencepiece_decoder(prefixed: bool) -> decoders.Decoder:
    """If `prefixed`, it drops the space that the encoder put before the text."""
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefixed:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)
