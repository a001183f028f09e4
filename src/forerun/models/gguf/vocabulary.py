"""Builds a GGUF file's tokenizer for the tokenizers library, by llama.cpp's rules."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from forerun.errors import ForerunError, first_line

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # the values of token_type
SPACE_MARK = "\u2581"  # how SentencePiece writes a space

# A file names one end token, but a chat's turns often end with another. Converters often give these the wrong type,
# so they are known by their text.
_END_TEXTS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>"),
    *("<eos>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# The markers for filling in the middle of code. Each role has one token: the file's choice, or else one of these.
_FIM_TEXTS = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim\u2581begin\uff5c>"),
        *("<PRE>", "\u2581<PRE>", "<|code_prefix|>", "<|prefix|>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim\u2581hole\uff5c>"),
        *("<SUF>", "\u2581<SUF>", "<|code_suffix|>", "<|suffix|>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim\u2581end\uff5c>"),
        *("<MID>", "\u2581<MID>", "<|code_middle|>", "<|middle|>"),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_TEMPLATE_ROLES = {"bos": "bos_token", "eos": "eos_token"}
_SENTENCEPIECE_IDS = {"bos_token_id": 1, "eos_token_id": 2}  # where the file gives none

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

# A file has only a name for the way that its tokenizer cuts text into words.
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = (
    rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}" for digits in ("{1,3}", "")
)
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
TEKKEN_WORDS, _GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{end}|{_LEAD}{_UPPER}+{_LOWER}*{end}|\p{{N}}{digits}|{_SYMBOLS}|{_SPACES}"
    for end, digits in (("", ""), (f"{_ENDINGS}?", "{1,3}"))
)
_WORD_PATTERNS = {
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "refact")},
    "tekken": [TEKKEN_WORDS],
    "gpt-4o": [_GPT4O],
    **{name: [_LLAMA3] for name in ("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "dbrx")},
    **{name: [_QWEN2] for name in ("qwen2", "deepseek-r1-qwen")},
}
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "tekken")


def build_tokenizer(metadata: Mapping[str, Any]) -> tuple[Tokenizer, dict[str, Any], list[int]]:
    """With the settings of a tokenizer_config.json, and the end tokens."""
    try:
        return _build(metadata)
    except ForerunError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise ForerunError(f"its tokenizer is missing or damaged ({first_line(error)}): download it again") from None


def _build(metadata: Mapping[str, Any]) -> tuple[Tokenizer, dict[str, Any], list[int]]:
    fields = _tokenizer_fields(metadata)
    pieces: list[str] = fields["tokens"]
    kinds = list(fields.get("token_type") or [_NORMAL] * len(pieces))
    if not isinstance(pieces, list) or len(kinds) != len(pieces):
        raise ValueError("tokens and token_type must be lists of one length")
    ids = {piece: token for token, piece in reversed(list(enumerate(pieces)))}
    codec = _byte_level(fields, ids) if fields["model"] == "gpt2" else _sentence_pieces(fields, ids, kinds)

    roles = _tokens_by_role(fields, ids, kinds)
    ends = _ends_by_text(ids, kinds)
    for token in ends:
        kinds[token] = _CONTROL
    ends += [roles[role] for role in _ENDING_ROLES if role in roles]
    ends += [_checked_id(token, "eos_token_ids", pieces) for token in fields.get("eos_token_ids", ())]

    trims = _is_phi3(metadata)  # its markers swallow the space after them
    codec.add_tokens(
        [
            AddedToken(piece, special=kind != _USER_DEFINED, normalized=False, rstrip=trims and _is_marker(piece))
            for piece, kind in zip(pieces, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    codec.post_processor = _post_processor(fields, roles)
    templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    settings = {
        **{name: pieces[roles[role]] for role, name in _TEMPLATE_ROLES.items() if role in roles},
        "chat_template": {name: metadata.get(key) for name, key in templates.items()},
        "start_every_chat": True,
    }
    return codec, settings, ends


def _tokenizer_fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    fields = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    if fields["model"] not in ("gpt2", "llama"):
        raise ForerunError(f"a tokenizer of the kind {fields['model']!r:.40} is not supported: choose another model")
    for key in fields:
        if key not in (*_APPLIED_KEYS, *_HARMLESS_KEYS) and not _KEY_OF_A_ROLE.fullmatch(key):
            raise ForerunError(f"{prefix}{key:.60} is not supported: choose another model")
    return fields


def _checked_id(token: object, key: str, pieces: Sequence[str]) -> int:
    if not isinstance(token, int) or not 0 <= token < len(pieces):
        raise ValueError(f"{key} is {token!r:.40}, which is not a token")
    return token


def _tokens_by_role(fields: Mapping[str, Any], ids: Mapping[str, int], kinds: list[int]) -> dict[str, int]:
    """Changes `kinds`, where such a token should have been typed as a control token."""
    roles = {}
    for role in dict.fromkeys(("bos", *_ENDING_ROLES, *_FIM_TEXTS)):
        key = f"{role}_token_id"
        if key in fields:
            roles[role] = _checked_id(fields[key], key, fields["tokens"])
        elif fields["model"] == "llama" and _SENTENCEPIECE_IDS.get(key, len(kinds)) < len(kinds):
            roles[role] = _SENTENCEPIECE_IDS[key]
        else:
            found = [ids[text] for text in _FIM_TEXTS.get(role, ()) if text in ids]
            if found:
                roles[role] = found[0]
                kinds[found[0]] = _CONTROL
    for token in (roles[role] for role in _TEMPLATE_ROLES if role in roles):
        if kinds[token] == _NORMAL and fields["tokens"][token].startswith("<"):  # or a template would spell it
            kinds[token] = _CONTROL
    return roles


def _ends_by_text(ids: Mapping[str, int], kinds: Sequence[int]) -> list[int]:
    texts = {text for text in _END_TEXTS if text in ids}
    if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
        texts.discard("<|end|>")  # in the Harmony format it ends one channel of an answer
    # In Qwen's and Gemma's vocabularies, </s> is the HTML tag.
    is_html = "</s>" in texts and kinds[ids["</s>"]] == _NORMAL and len(texts) > 1
    if is_html or "<|tool_response>" in texts:
        texts.discard("</s>")
    return sorted(ids[text] for text in texts)


def _post_processor(fields: Mapping[str, Any], roles: Mapping[str, int]) -> processors.PostProcessor:
    """Puts the start and end tokens around a raw prompt."""
    usual = {"bos": fields["model"] == "llama" or fields.get("pre") in _WHOLE_WORDS_FIRST, "eos": False}
    wanted = [role for role in usual if fields.get(f"add_{role}_token", usual[role]) and role in roles]
    special = [{"id": role, "ids": [roles[role]], "tokens": [fields["tokens"][roles[role]]]} for role in wanted]
    form = [part for part in ("bos", "$A", "eos") if part == "$A" or part in wanted]
    return processors.TemplateProcessing(single=form, special_tokens=special)


def _is_phi3(metadata: Mapping[str, Any]) -> bool:
    name = str(metadata.get("general.name")).lower()
    return metadata.get("general.architecture") == "phi3" or "phi-3" in name or "phi3" in name


def _is_marker(piece: str) -> bool:
    return piece not in ("<s>", "<unk>", "<|endoftext|>")


def _byte_level(fields: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    name = fields.get("pre")
    if name not in _WORD_PATTERNS:
        raise ForerunError(f"the pre-tokenizer {name!r:.40} is not supported: choose from {', '.join(_WORD_PATTERNS)}")
    merges = [tuple(merge.split(" ")) for merge in fields.get("merges", ())]
    for left, right in merges:
        if left + right not in ids:  # the library would panic
            raise ValueError(f"the merge of {left!r:.40} and {right!r:.40} is not a token")
    codec = Tokenizer(models.BPE(ids, merges, ignore_merges=name in _WHOLE_WORDS_FIRST))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _WORD_PATTERNS[name]]
    codec.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    if _WORD_PATTERNS[name] == [_QWEN2]:
        codec.normalizer = normalizers.NFC()
    codec.decoder = decoders.ByteLevel()
    return codec


def _sentence_pieces(fields: Mapping[str, Any], ids: dict[str, int], kinds: Sequence[int]) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the best piece, so each way to split a piece is a merge."""
    scores = fields.get("scores") or [0.0] * len(kinds)
    best_first = sorted(
        (piece for piece in ids if kinds[ids[piece]] == _NORMAL), key=lambda piece: (-scores[ids[piece]], ids[piece])
    )
    splits = ((piece[:at], piece[at:]) for piece in best_first for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    unknown = next((piece for piece in ids if kinds[ids[piece]] == _UNKNOWN), None)
    codec = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixed = bool(fields.get("add_space_prefix", True))
    prefix = [normalizers.Prepend(SPACE_MARK)] if prefixed else []
    codec.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
    codec.decoder = sentencepiece_decoder(prefixed)
    return codec


def sentencepiece_decoder(prefixed: bool) -> decoders.Decoder:
    """If `prefixed`, it drops the space that the encoder put before the text."""
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefixed:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)
