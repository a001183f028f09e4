"""Checks Forerun's reading of GGUF against files from llama.cpp's own converter.

    python benchmarks/converted_gguf.py PATH_TO_LLAMA_CPP [CASE ...]

It converts the tiny random models in tests/families, and compares each file's logits with transformers'.
"""

import argparse
import json
import logging
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

TOLERANCE = 2e-3


def convert(llama_cpp: Path, folder: Path, path: Path) -> None:
    """The converter knows only published tokenizers, so it is handed ours."""
    import conversion
    from tiny_gguf import write_vocabulary

    config = json.loads((folder / "config.json").read_text())
    model_class = conversion.get_model_class(config["architectures"][0])
    arguments = ["convert", str(folder), "--outfile", str(path), "--outtype", "f32"]
    if model_class.supports_mtp_export:  # transformers writes no such head
        arguments.append("--no-mtp")
    with (
        mock.patch.object(model_class, "set_vocab", lambda self: write_vocabulary(self.gguf_writer)),
        mock.patch.object(sys, "argv", arguments),
    ):
        runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


def largest_error(llama_cpp: Path, case, folder: Path) -> float:
    from engines import load_target
    from tiny import chain_logits, reference_logits

    tokens = [(37 * position * position + 11) % 256 for position in range(80)]
    expected = reference_logits(case.write(folder, **case.for_converter), tokens)
    convert(llama_cpp, folder, folder / "model.gguf")
    return float(abs(chain_logits(load_target(folder / "model.gguf"), tokens) - expected).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, help="a copy of llama.cpp's source, whose converter is run")
    parser.add_argument("cases", nargs="*", help="their names (default: all that have a GGUF layout)")
    arguments = parser.parse_args()
    sys.path[:0] = map(str, [arguments.llama_cpp, arguments.llama_cpp / "gguf-py", Path(__file__).parents[1] / "tests"])
    logging.disable(logging.WARNING)
    from families import all_cases

    cases = all_cases()
    failures = 0
    for name in arguments.cases or [name for name, case in cases.items() if case.to_gguf]:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                error = largest_error(arguments.llama_cpp, cases[name], Path(scratch))
                outcome = f"largest error in the logits {error:.1e}"
                failures += not error < TOLERANCE
            except Exception as problem:
                outcome = f"failed: {problem!r}"
                failures += 1
        print(f"{name}: {outcome}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
