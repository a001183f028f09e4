import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.errors import ForerunError
from forerun.files import decode_text, read_text

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "id,prompt\n1,Какая столица Франции?\n2,Назовите три цвета радуги\n"),
        ("cp1251", "prompt\nПривет\n"),  # noqa: RUF001
        ("mac_roman", "id,prompt\n1,Où est le café le plus proche ?\n2,Décris l'été à Genève en français\n"),
        ("mac_roman", "prompt\nWie groß ist München?\nErzähle über Österreich\n"),
        ("cp1252", "prompt\nWie groß ist München?\nErzähle über Österreich\n"),
        ("cp1252", "prompt\nNão sei a informação\n"),
        ("cp1252", "prompt\ncafé\n"),
        ("cp932", "prompt\n日本の首都はどこですか\n"),
        ("gb18030", "prompt\n法国的首都是哪里?\n"),
    ],
)
def test_a_code_page_gives_its_text_with_a_notice(encoding, text, caplog):
    assert decode_text(text.encode(encoding), "a.csv") == text
    assert f"read as {encoding}" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_needs_no_notice(encoding, caplog):
    assert decode_text("prompt\r\nПривет, café\r".encode(encoding), "a.csv") == "prompt\nПривет, café\n"  # noqa: RUF001
    assert not caplog.text


@given(TEXTS, st.sampled_from(["", "+/v8 ", "# coding: cp1251\n", "Ã©Ã© ???!!!§§§"]))
def test_utf8_is_never_taken_for_anything_else(text, opening):
    assert decode_text((opening + text).encode(), "a.txt") == opening + text


@given(TEXTS.filter(bool))
def test_a_byte_order_mark_is_believed(text):
    assert decode_text(codecs.BOM_UTF16_BE + text.encode("utf-16-be"), "a.txt") == text


@given(st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF32_BE]), st.binary())
def test_any_bytes_give_text_or_our_error(mark, data):
    try:
        text = decode_text(mark + data, "a.txt")
    except ForerunError as error:
        text = str(error)
    assert not set(text) & set("\0\r")


def test_a_stray_byte_does_not_garble_the_rest_of_a_utf8_file():
    data = "café\nthé\n".encode() + b"\xe9\n"
    assert decode_text(data, "a.txt", errors="replace") == "café\nthé\n\ufffd\n"
    with pytest.raises(ForerunError, match="line 3, is not UTF-8"):
        decode_text(data, "a.txt")


def test_json_and_toml_are_never_read_in_a_code_page(tmp_path):
    (tmp_path / "a.toml").write_bytes('\nname = "café"'.encode("cp1252"))
    with pytest.raises(ForerunError, match="line 2, is not UTF-8"):
        read_text(tmp_path / "a.toml")


def test_an_image_is_refused():
    with pytest.raises(ForerunError, match="is binary"):
        decode_text(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x10\0\0\0\x10\x08\x06\0\0\0\x1f", "a.png")
