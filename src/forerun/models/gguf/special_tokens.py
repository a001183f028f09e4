"""Which of a GGUF file's tokens start a text, end an answer or are never split, by llama.cpp's rules."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # the values of token_type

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
TEMPLATE_ROLES = {"bos": "bos_token", "eos": "eos_token"}
_SENTENCEPIECE_IDS = {"bos_token_id": 1, "eos_token_id": 2}  # where the file gives none


def _checked_id(token: object, key: str, pieces: Sequence[str]) -> int:
    if not isinstance(token, int) or not 0 <= token < len(pieces):
        raise ValueError(f"{key} is {token!r:.40}, which is not a token")
    return token


def tokens_by_role(fields: Mapping[str, Any], ids: Mapping[str, int], kinds: list[int]) -> dict[str, int]:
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
                kinds[found[0]] = CONTROL
    for token in (roles[role] for role in TEMPLATE_ROLES if role in roles):
        if kinds[token] == NORMAL and fields["tokens"][token].startswith("<"):  # or a template would spell it
            kinds[token] = CONTROL
    return roles


def end_tokens(
    fields: Mapping[str, Any], ids: Mapping[str, int], kinds: list[int], roles: Mapping[str, int]
) -> list[int]:
    """Changes `kinds`, as tokens_by_role does."""
    known = {text for text in _END_TEXTS if text in ids}
    exempt = set()
    if known & {"<|call|>", "<|calls|>"} and known & {"<|return|>", "<|flush|>"}:
        exempt.add("<|end|>")  # in the Harmony format it ends one channel of an answer
    if "<|tool_response>" in known:
        exempt.add("</s>")  # in Gemma 4's vocabulary it is the HTML tag
    if "</s>" in known and kinds[ids["</s>"]] == NORMAL and len(known - exempt) > 1:
        known.discard("</s>")  # so it is in Qwen's and Gemma 3's, unless the file names it as an end

    ends = sorted(ids[text] for text in known - exempt)
    for token in ends:
        kinds[token] = CONTROL
    named = [roles[role] for role in _ENDING_ROLES if role in roles]
    named += [_checked_id(token, "eos_token_ids", fields["tokens"]) for token in fields.get("eos_token_ids", ())]
    return ends + [token for token in named if fields["tokens"][token] not in exempt]


def added_tokens(
    metadata: Mapping[str, Any], pieces: Sequence[str], ids: Mapping[str, int], kinds: Sequence[int]
) -> dict[int, AddedToken]:
    """The tokens that are found in a text before it is cut into words."""
    trims = _is_phi3(metadata)  # its markers swallow the space after them
    added = {}
    for token in [token for token, kind in enumerate(kinds) if kind != NORMAL]:
        piece, kind = pieces[token], kinds[token]
        if piece and kind in (UNKNOWN, CONTROL, USER_DEFINED):
            rstrip = trims and _is_marker(piece)
            added[ids[piece]] = AddedToken(piece, special=kind != USER_DEFINED, normalized=False, rstrip=rstrip)
    return added


def _is_phi3(metadata: Mapping[str, Any]) -> bool:
    name = str(metadata.get("general.name")).lower()
    return metadata.get("general.architecture") == "phi3" or "phi-3" in name or "phi3" in name


def _is_marker(piece: str) -> bool:
    return piece not in ("<s>", "<unk>", "<|endoftext|>")
