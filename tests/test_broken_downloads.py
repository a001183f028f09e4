"""Files with a gap of zeros and Git LFS pointers are refused. Sound files with many zeros are not."""

import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from tiny import altered
from tiny_gguf import Type, write_gguf

from forerun import Engine
from forerun.errors import ForerunError
from forerun.models.damage import check_not_zeroed
from forerun.models.tensors import tensors_in

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
GAPS = [(0.5, 1), (0.3, 0.6), (0.9, 1), (0.2, 0.25)]


def zero(path, start, stop):
    data = bytearray(path.read_bytes())
    first, last = int(start * len(data)), int(stop * len(data))
    data[first:last] = bytes(last - first)
    path.write_bytes(data)


@pytest.mark.parametrize("gap", GAPS)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_gap_in_safetensors_is_refused(target, tmp_path, backend, gap):
    folder = altered(target, tmp_path)
    zero(folder / "model.safetensors", *gap)
    with pytest.raises(ForerunError, match=r"only zeros .*model\.safetensors and download it again"):
        Engine(folder, backend=backend)


def test_a_gap_of_one_mebibyte_is_found_in_a_large_file(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"weight": np.full((100_000, 1000), 0.1, np.float32)}, path)
    with path.open("r+b") as file:
        for start in range(10**8, 10**8 + 2**21, 2**18):
            file.seek(start)
            sound = file.read(2**20)
            os.pwrite(file.fileno(), bytes(2**20), start)
            with pytest.raises(ForerunError, match="only zeros"):
                check_not_zeroed(tensors_in(path))
            os.pwrite(file.fileno(), sound, start)
    path.unlink()


def test_a_gap_in_any_shard_is_refused(tiny, tmp_path):
    for shard in sorted(tiny(shard="40kB").glob("*.safetensors")):
        folder = shutil.copytree(shard.parent, tmp_path / shard.stem)
        zero(folder / shard.name, 0.5, 1)
        with pytest.raises(ForerunError, match=f"{shard.name} and download it again"):
            Engine(folder)


@pytest.mark.parametrize("gap", GAPS)
@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0])
def test_a_gap_in_gguf_is_refused(tiny, tmp_path, kind, gap):
    write_gguf(tiny(hidden_size=128, intermediate_size=128), tmp_path / "m.gguf", kinds=(kind,))
    zero(tmp_path / "m.gguf", *gap)
    with pytest.raises(ForerunError, match=r"only zeros .*m\.gguf and download it again"):
        Engine(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "name", ["model.safetensors", "tokenizer.json", "config.json", "generation_config.json", "m.gguf"]
)
def test_a_git_lfs_pointer_is_refused(target, tmp_path, name):
    path = altered(target, tmp_path) / name
    path.write_text(POINTER)
    with pytest.raises(ForerunError, match=f"{name} is a Git LFS pointer.*download it again"):
        Engine(path if name == "m.gguf" else path.parent)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("zeros") / "model.safetensors"


FORMS = ["dense", "zeros", "first rows", "last rows", "rows and columns", "pruned", "identity", "mask", "bias"]


@given(st.lists(st.sampled_from(FORMS), min_size=1, max_size=6), st.integers(0, 99), st.sampled_from(["f2", "f4"]))
def test_the_zeros_of_a_sound_model_are_let_through(scratch, forms, seed, dtype):
    rng = np.random.default_rng(seed)
    tensors = {"z.norm.weight": np.ones(64, dtype)}
    for number, form in enumerate(forms):
        matrix = rng.standard_normal((70, 300))
        cut = rng.integers(1, 69)
        if form == "first rows":
            matrix[:cut] = 0
        elif form == "last rows":
            matrix[cut:] = 0
        elif form == "rows and columns":
            matrix[cut:] = matrix[:, 4 * cut :] = 0
        elif form == "pruned":
            matrix[np.abs(matrix) < rng.choice([0.7, 1.7])] = 0
            matrix[cut:] = 0
        elif form != "dense":
            others = {"zeros": 0 * abs(matrix), "identity": np.eye(70, 300), "mask": np.tri(300), "bias": np.zeros(999)}
            matrix = others[form]
        tensors[f"{number}.weight"] = matrix.astype(dtype)
    save_file(tensors, scratch)
    assert check_not_zeroed(tensors_in(scratch)) is None


def test_a_large_file_is_probed_again_only_once_it_has_changed(target, tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.models.damage._REMEMBERED_BYTES", 0)
    path = altered(target, tmp_path) / "model.safetensors"
    tensors = tensors_in(path)
    check_not_zeroed(tensors)
    with monkeypatch.context() as patch:
        patch.setattr("forerun.models.damage._TensorFile", lambda *_: pytest.fail("it was probed again"))
        check_not_zeroed(tensors)
    zero(path, 0.3, 0.6)
    with pytest.raises(ForerunError, match="only zeros in bytes"):
        check_not_zeroed(tensors)
