"""Checks GGUF tokenizers against the ids that llama.cpp expects, in the ggml-vocab-* files of its models folder."""

import argparse
from pathlib import Path

from forerun.errors import ForerunError
from forerun.models.gguf.header import read_gguf
from forerun.models.gguf.vocabulary import build_tokenizer
from forerun.models.tokenizer import Tokenizer

_SEPARATOR = "\n__ggml_vocab_test__\n"


def read_cases(path: Path) -> list[tuple[str, list[int]]]:
    """Each text, with its ids."""
    texts = Path(f"{path}.inp").read_bytes().decode().split(_SEPARATOR)[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    return list(zip(texts, expected, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the models folder of llama.cpp's source")
    paths = [path.with_suffix("") for path in sorted(parser.parse_args().folder.glob("ggml-vocab-*.gguf.inp"))]
    if not paths:
        parser.error("the folder has no ggml-vocab-*.gguf.inp files")
    differing = 0
    for path in paths:
        try:
            codec, settings, _ = build_tokenizer(read_gguf(path)[0])
        except ForerunError as error:
            print(f"{path.name}: refused, since {str(error).split(':')[0]}")
            continue
        tokenizer = Tokenizer(path.name, codec, settings)
        cases = read_cases(path)
        wrong = [text for text, expected in cases if tokenizer.encode_raw([text]) != [expected]]
        print(f"{path.name}: {len(cases) - len(wrong)} of {len(cases)} texts get llama.cpp's ids")
        for text in wrong:
            print(f"  differs: {text!r:.100}")
        differing += len(wrong)
    raise SystemExit(1 if differing else 0)


if __name__ == "__main__":
    main()
