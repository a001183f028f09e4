"""How byte-level tokenizers cut a text into words before they merge. A GGUF file has only a name for it."""

from typing import NamedTuple

from forerun.errors import ForerunError


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the parts that the one before it leaves
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
    adds_start: bool = False  # unless the file says otherwise
    composes: bool = False  # the text is put in Unicode's form NFC, as the model's own tokenizer does


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_LINES_OR_SPACES = rf"\s*[\r\n]+|{_SPACES}"
_DIGIT = r"\p{N}"
_UP_TO_3_DIGITS = r"\p{N}{1,3}"
_NUMBER = r"\p{N}+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _any_case(digits: str, word: str = r"\p{L}+", symbols: str = rf"{_SYMBOLS}[\r\n]*") -> str:
    """GPT-4's pattern and its variants."""
    return f"{_ENDINGS}|{_LEAD}{word}|{digits}|{symbols}|{_LINES_OR_SPACES}"


def _by_case(
    digits: str,
    ending: str = f"{_ENDINGS}?",
    upper: str = _UPPER,
    lower: str = _LOWER,
    symbols: str = rf"{_SYMBOLS}[\r\n/]*",
) -> str:
    """GPT-4o's pattern and its variants, in which a capital after a small letter begins a new word."""
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return f"{words}|{digits}|{symbols}|{_LINES_OR_SPACES}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?{_NUMBER}|{_SYMBOLS}|{_SPACES}"
_GPT4 = _any_case(_UP_TO_3_DIGITS)
_GPT4O = _by_case(_UP_TO_3_DIGITS)
TEKKEN_WORDS = _by_case(_DIGIT, ending="")
_QWEN2 = _any_case(_DIGIT)
_QWEN35 = _any_case(_DIGIT, word=r"[\p{L}\p{M}]+", symbols=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_SEED = _any_case(_DIGIT, symbols=_SYMBOLS)
_KIMI = r"\p{Han}+|" + _by_case(
    _UP_TO_3_DIGITS,
    upper=rf"[{_UPPER}&&\P{{Han}}]",
    lower=rf"[{_LOWER}&&\P{{Han}}]",
    symbols=rf"{_SYMBOLS}[\r\n]*",
)
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_THOUSANDS = (r"\d+", r"\A\d{1,2}(?=(?:\d{3})+\z)", r"\d{3}")  # 1234567 becomes 1, 234 and 567

_LINE_BREAK = r"[\r\n]"
_ASIAN_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek LLM's letters are those that have a case, but for some of Armenian, Georgian, phonetics and mathematics.
_UNLISTED_LETTERS = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d50}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
_DEEPSEEK_LLM = (
    _LINE_BREAK,
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED_LETTERS}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _ASIAN_SCRIPTS,
    _NUMBER,
)
_DEEPSEEK_V3 = (
    _UP_TO_3_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _LINES_OR_SPACES,
)

_NAMES = {
    PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}")): ("default",),
    PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")): ("falcon",),
    PreTokenizer((_GPT2,)): (
        *("gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "a.x-4.0", "mellum", "exaone4", "trillion"),
        "granite-docling",
    ),
    PreTokenizer((_DIGIT, _GPT2)): (
        *("starcoder", "refact", "command-r", "smollm", "codeshell", "exaone", "minerva-7b", "mellum2"),
    ),
    PreTokenizer((_GPT4,)): ("dbrx", "smaug-bpe", "chatglm-bpe"),
    PreTokenizer((_GPT4,), whole_words=True): ("glm4", "glm5"),
    PreTokenizer((_GPT4,), whole_words=True, adds_start=True): (
        *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"),
    ),
    PreTokenizer((_UP_TO_3_DIGITS, _any_case(_NUMBER)), whole_words=True): ("minicpm5",),
    PreTokenizer((_QWEN2,), composes=True): ("qwen2", "deepseek-r1-qwen"),
    PreTokenizer((_QWEN2,)): (
        *("stablelm2", "hunyuan", "solar-open", "grok-2", "kormo", "megrez"),
        *("bailingmoe", "bailingmoe2", "llada-moe"),
    ),
    PreTokenizer((r"\n+", _QWEN2)): ("laguna",),
    PreTokenizer((_QWEN35,)): ("qwen35",),  # and Qwen4. llama.cpp's cases keep accents apart from their letters.
    PreTokenizer((_SEED,)): ("seed-coder",),
    PreTokenizer((_GPT4O,)): ("gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"),
    PreTokenizer((_GPT4O,), whole_words=True): ("inkling2",),
    PreTokenizer((*_THOUSANDS, _GPT4O)): ("tiny_aya", "cohere2moe"),
    PreTokenizer((TEKKEN_WORDS,), whole_words=True, adds_start=True): ("tekken",),
    PreTokenizer((_KIMI,)): ("kimi-k2",),
    PreTokenizer((_BLOOM,)): ("bloom", "poro-chat", "gpt3-finnish"),
    PreTokenizer((_BLOOM, _DIGIT)): ("viking",),
    PreTokenizer(_DEEPSEEK_LLM): ("deepseek-llm",),
    PreTokenizer((_LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, _DIGIT)): ("deepseek-coder",),
    PreTokenizer(_DEEPSEEK_V3): ("deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"),
}
PRE_TOKENIZERS = {name: rules for rules, names in _NAMES.items() for name in names}


def find_pre_tokenizer(name: str) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        raise ForerunError(
            f"the pre-tokenizer {name!r:.40} is not supported: choose another model, or this one's safetensors"
        )
    return PRE_TOKENIZERS[name]
