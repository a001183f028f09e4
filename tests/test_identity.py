"""A model is known by its content, and so are the caches that are made from it."""

import json
import os
import shutil
import time

import numpy as np
import pytest
from tiny import altered, chain_of
from tiny_gguf import write_gguf

from forerun import Engine
from forerun.models import identity
from forerun.models.identity import files_identity, model_identity
from forerun.models.model import Model


def overwrite(path, offset, data):
    """As `cp -p` would leave it: the same inode, size and time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SEGMENT_BYTES", 2**21)
    path = tmp_path / "large"
    path.write_bytes(np.random.default_rng(0).bytes(5_000_000))
    return path


def test_a_copy_is_the_same_model(target, tmp_path):
    copy = shutil.copytree(target, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "answers.json").write_text("[]")
    assert model_identity(Model(copy)) == model_identity(Model(target))


def test_any_file_that_shapes_an_answer_makes_another_model(target, tmp_path):
    folder = altered(target, tmp_path)
    seen = [model_identity(Model(folder))]
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text() + " ")
        seen.append(model_identity(Model(folder)))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    seen.append(model_identity(Model(folder)))
    overwrite(folder / "model.safetensors", 100_001, b"ab")
    seen.append(model_identity(Model(folder)))
    assert len(set(seen)) == 7


def test_an_adapter_and_a_gguf_file_are_known_by_content(target, draft, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    seen = [model_identity(Model(target))]
    for base, weights in ((target, target), (target, draft), (draft, draft)):
        (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
        shutil.copyfile(weights / "model.safetensors", adapter / "adapter_model.safetensors")
        seen.append(model_identity(Model(adapter)))
    for folder in (target, draft):
        write_gguf(folder, tmp_path / "m.gguf")
        seen.append(model_identity(Model(tmp_path / "m.gguf")))
    assert len(set(seen)) == 6


def test_a_large_file_is_read_once(large, monkeypatch):
    digest = files_identity([large])
    monkeypatch.setattr(identity, "_hash_file", lambda _: pytest.fail("it was read again"))
    assert files_identity([large]) == digest


def test_one_byte_of_a_large_file_is_noticed_at_once(large):
    seen = [files_identity([large])]
    for offset in (10_000, 2**21 - 1, 2**21, 4_999_999):
        overwrite(large, offset, bytes([large.read_bytes()[offset] ^ 1]))
        seen.append(files_identity([large]))
    assert len(set(seen)) == 5


def test_a_file_is_not_hashed_within_the_tick_of_its_last_change(large, monkeypatch):
    ages = []
    monkeypatch.setattr("forerun.models.file_notes._FINE_TICK", 0.2)
    monkeypatch.setattr(identity, "_hash_file", lambda _: ages.append(time.time() - large.stat().st_ctime) or "")
    files_identity([large])
    assert ages[0] > 0.19


def test_searched_layers_belong_to_a_models_content(target, draft, tmp_path, monkeypatch, caplog):
    def searches(folder):
        caplog.clear()
        Engine(folder, chain_of({"part": "searched-skips", "trials": 1}), threads=1)
        return "Searching" in caplog.text

    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    caplog.set_level("INFO", "forerun")
    folder = shutil.copytree(target, tmp_path / "copy")
    assert searches(target)
    assert not searches(folder)
    overwrite(folder / "model.safetensors", 0, (draft / "model.safetensors").read_bytes())
    assert searches(folder)
