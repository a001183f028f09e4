"""Checks GGUF tokenizers against the ids that llama.cpp expects, in the ggml-vocab-* files of its models folder.

It also times what a start needs: reading the header, building the tokenizer and encoding a short prompt.
"""

import argparse
import time
from pathlib import Path

from forerun.errors import ForerunError
from forerun.models.gguf.header import read_gguf
from forerun.models.gguf.vocabulary import build_tokenizer
from forerun.models.tokenizer import Tokenizer

_SEPARATOR = "\n__ggml_vocab_test__\n"
_PROMPT = "Explain in three sentences why the sky is blue at noon and red at sunset."
# These belong to models for embeddings, which generate no text.
_NOT_GENERATORS = ("bert", "t5")


def read_cases(path: Path) -> list[tuple[str, list[int]]]:
    """Each text, with its ids. Some vocabularies have none."""
    if not Path(f"{path}.inp").exists():
        return []
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(_SEPARATOR).split(_SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    return list(zip(texts, expected, strict=True))


def wrong_texts(tokenizer: Tokenizer, cases: list[tuple[str, list[int]]]) -> set[str]:
    encoded = tokenizer.encode_raw([text for text, _ in cases])
    return {text for (text, expected), tokens in zip(cases, encoded, strict=True) if tokens != expected}


def check(path: Path) -> bool:
    start = time.perf_counter()
    metadata, _ = read_gguf(path)
    read = time.perf_counter()
    try:
        codec, settings, _ = build_tokenizer(metadata)
    except ForerunError as error:
        print(f"{path.name}: refused, since {str(error).split(':')[0]}")
        return metadata.get("tokenizer.ggml.model") in _NOT_GENERATORS
    tokenizer = Tokenizer(path.name, codec, settings)
    prompt = tokenizer.encode(_PROMPT)
    encoded = time.perf_counter()

    # The first texts are encoded with a part of the vocabulary, and later ones with all of it.
    cases = read_cases(path)
    wrong = wrong_texts(tokenizer, cases)
    tokenizer.warm_up()
    wrong |= wrong_texts(tokenizer, cases)
    print(
        f"{path.name}: {sum(text not in wrong for text, _ in cases)} of {len(cases)} texts get llama.cpp's ids; "
        f"header {read - start:.2f} s, tokenizer and first prompt {encoded - read:.2f} s"
    )
    if tokenizer.decode(prompt) != _PROMPT:
        wrong.add(_PROMPT)
    for text in sorted(wrong):
        print(f"  differs: {text!r:.100}")
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the models folder of llama.cpp's source")
    paths = sorted(parser.parse_args().folder.glob("ggml-vocab-*.gguf"))
    if not paths:
        parser.error("the folder has no ggml-vocab-*.gguf files")
    passed = [check(path) for path in paths]
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
