"""Applies the files beside a tokenizer.json to its tokenizer, as transformers does.

Where there is a tokenizer.json, transformers ignores add_bos_token and add_eos_token: the post-processor decides.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from forerun.errors import ForerunError, first_line
from forerun.files import read_text
from forerun.models.gguf.pre_tokenizers import TEKKEN_WORDS
from forerun.models.gguf.vocabulary import SPACE_MARK, sentencepiece_decoder
from forerun.models.repository import Repository

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
# Their tokenizer_config.json often names Llama's class, and transformers takes their tokenizer.json as it is.
_TYPES_WITHOUT_A_CLASS = (
    *_MISTRAL_TYPES,
    *("mixtral", "ministral3", "phi3", "phimoe", "llava", "llava_next", "vipllava", "aria", "granite", "stablelm"),
    *("jamba", "nemotron", "minicpm3", "internlm3", "ernie4_5", "ernie4_5_moe", "paddleocr_vl", "iquestcoder"),
)
_BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "GPTNeoXTokenizer", "RobertaTokenizer", "BartTokenizer", "Qwen2Tokenizer")
_WORD_SPLITTING_CLASSES = ("T5Tokenizer", "MBartTokenizer")
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read_settings(repository: Repository) -> dict[str, Any]:
    """tokenizer_config.json, with what the older files and the template files say."""
    settings = repository.read_optional_json("tokenizer_config.json")
    older = {key: value for key, value in repository.read_optional_json("special_tokens_map.json").items() if value}
    if "added_tokens_decoder" in settings:
        settings |= {key: older[key] for key in named_tokens(older).keys() - named_tokens(settings).keys()}
    else:
        settings |= older
        settings["added_tokens"] = repository.read_optional_json("added_tokens.json")
    templates = named_templates(settings.get("chat_template"))
    if repository.has(_TEMPLATE_FILES["default"]):
        templates = {}
    elif not templates:  # older models of images
        templates = named_templates(repository.read_optional_json("chat_template.json").get("chat_template"))
    return settings | {"chat_template": templates | read_template_files(repository)}


def read_template_files(repository: Repository) -> dict[str, str]:
    return {name: read_text(repository.fetch(file)) for name, file in _TEMPLATE_FILES.items() if repository.has(file)}


def named_templates(stated: object) -> dict[str, str]:
    """The chat_template of a config is one template, a list of named ones, or a dict of them."""
    if isinstance(stated, list):
        stated = {str(each.get("name")): each.get("template") for each in stated if isinstance(each, dict)}
    named = stated if isinstance(stated, dict) else {"default": stated}
    return {name: source for name, source in named.items() if source and isinstance(source, str)}


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as bos_token, which templates read."""
    extra = settings.get("extra_special_tokens")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: content for key, content in contents.items() if isinstance(content, str)}


def apply_settings(codec: Tokenizer, settings: Mapping[str, Any], repository: Repository) -> frozenset[str]:
    """Changes `codec`, and returns the tokens that are new to it."""
    config = repository.read_optional_json("config.json")
    try:
        if settings.get("split_special_tokens"):
            raise ForerunError("split_special_tokens is not supported, since templates need their tokens: remove it")
        _apply_class_options(codec, settings, config)
        return _add_tokens(codec, settings)
    except ForerunError as error:
        raise ForerunError(f"tokenizer_config.json of {repository.name}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:  # a value of the wrong type
        raise ForerunError(
            f"tokenizer_config.json of {repository.name} is damaged ({first_line(error)}): download it again"
        ) from None


def _add_tokens(codec: Tokenizer, settings: Mapping[str, Any]) -> frozenset[str]:
    present = {added.content: added for added in codec.get_added_tokens_decoder().values()}
    named = set(named_tokens(settings).values())
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    if not isinstance(listed, list):
        listed = []
    extra = [each["content"] if isinstance(each, dict) else each for each in listed]

    numbered = {int(token): entry for token, entry in (settings.get("added_tokens_decoder") or {}).items()}
    for content, token in (settings.get("added_tokens") or {}).items():
        if content not in present:
            special = content in named or content in extra
            numbered[int(token)] = {"content": content, "special": special, "normalized": not special}
    wanted = {}
    for _, entry in sorted(numbered.items()):
        flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        flags["special"] = flags.get("special", False) or entry["content"] in named
        wanted[entry["content"]] = AddedToken(entry["content"], **flags)
    for content in (*named_tokens(settings).values(), *extra):
        if content and content not in present:
            wanted.setdefault(content, AddedToken(content, special=True, normalized=False))

    new = frozenset(content for content in wanted if codec.token_to_id(content) is None)
    changed = [added for content, added in wanted.items() if repr(added) != repr(present.get(content))]
    if changed:
        codec.add_tokens(changed)
    for token, entry in numbered.items():
        if entry["content"] not in new:
            continue
        assigned = codec.token_to_id(entry["content"])
        if assigned != token:
            raise ForerunError(
                f"the added token {entry['content']!r:.60} has the id {token}, but the next free id is {assigned}: "
                "use the tokenizer.json that belongs to this model"
            )
    return new


def _apply_class_options(codec: Tokenizer, settings: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """transformers' tokenizer classes take some steps from their options, whatever tokenizer.json says."""
    model_type = config.get("model_type")
    name = str(settings.get("tokenizer_class") or config.get("tokenizer_class")).removesuffix("Fast")
    prefixed = settings.get("add_prefix_space")
    if model_type in _TYPES_WITHOUT_A_CLASS:
        name = ""
    is_sentencepiece = isinstance(codec.model, models.BPE) and codec.model.byte_fallback
    if name == "LlamaTokenizer" and is_sentencepiece:
        _set_space_prefix(codec, prefixed is not False, legacy=bool(settings.get("legacy")))
    elif name == "CodeLlamaTokenizer" and is_sentencepiece:
        _set_space_prefix(codec, prefixed is not False, legacy=False)
    elif name in _WORD_SPLITTING_CLASSES and isinstance(codec.model, models.Unigram):
        # Otherwise a line break at the end of a prompt would be a token.
        codec.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    elif name in _BYTE_LEVEL_CLASSES and prefixed is not None:
        steps = codec.pre_tokenizer
        for step in steps if isinstance(steps, pre_tokenizers.Sequence) else [steps]:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = prefixed
    elif name == "BertTokenizer" and isinstance(codec.normalizer, normalizers.BertNormalizer):
        for key in _BERT_OPTIONS.keys() & settings.keys():
            setattr(codec.normalizer, _BERT_OPTIONS[key], settings[key])
    fixes_words = settings.get("fix_mistral_regex") and model_type in _MISTRAL_TYPES
    if fixes_words and isinstance(codec.pre_tokenizer, pre_tokenizers.Sequence):
        codec.pre_tokenizer[0] = pre_tokenizers.Split(Regex(TEKKEN_WORDS), "isolated")


def _set_space_prefix(codec: Tokenizer, prefixed: bool, legacy: bool) -> None:
    """SentencePiece puts a space before the text. With `legacy`, it puts one after each special token too."""
    scheme = "never"
    if prefixed:
        scheme = "always" if legacy else "first"
    codec.normalizer = None
    codec.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=scheme, split=False)
    codec.decoder = sentencepiece_decoder(prefixed)
