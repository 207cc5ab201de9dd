import gzip
import hashlib
import io
import os
import random
import re
import tarfile
import unicodedata
import urllib.request
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import TEXT, records, same_weights, shared, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from test_records import flags, train

import chargpt
from chargpt.corpus import locations, stream, textfile
from chargpt.corpus.batches import Windows
from chargpt.corpus.reading import normalise
from chargpt.corpus.textfile import TextFile
from chargpt.corpus.tokenizers import ByteTokenizer, Tokenizer, WhitespaceTokenizer
from chargpt.tasks import load_task

MIXED = "Café déjà vu, 한국어 and 红楼梦 😀\nsecond line\n" * 12
FRENCH = (
    "Le matin, l'élève déjà réveillé était à côté de la fenêtre, où sa mère préparait le café.\n"
)
LEGACY = {
    "latin-1": FRENCH,
    "cp1252": "“Voilà”, dit-il — " + FRENCH,
    "cp1251": "Вечером мы долго сидели у реки и говорили о том, что будет с нами потом.\n",
    "gb18030": "今天早上我们一起去学校，路上看见很多人在公园里散步，大家都说天气非常好。\n",
    "big5": "今天早上我們一起去學校，路上看見很多人在公園裡散步，大家都說天氣非常好。\n",
    "mac_cyrillic": "Вечером мы долго сидели у реки. Я говорил о том, что будет с Яной потом.\n",
    "cp932": "今日の朝、私たちは髙い山へ行きました。公園では人が散歩していました。\n",
    "shift_jis": "今日の朝、私たちは学校へ行きました。公園では人が散歩していました。\n",
}


def saved(content, name="file.txt"):
    Path(name).write_bytes(content)
    return Path(name)


def read(cli, content, *words):
    return cli("data", saved(content), "--text", *words)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_same_text_however_it_was_saved(cli, encoding, newline, monkeypatch):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 7)
    for form in ("NFC", "NFD"):
        content = unicodedata.normalize(form, MIXED).replace("\n", newline).encode(encoding)
        assert cli("data", saved(content, "mön texte.txt"), "--text").out == MIXED
        assert read(cli, gzip.compress(content)).out == MIXED


def test_the_same_run_however_the_text_was_saved():
    other = unicodedata.normalize("NFD", MIXED).replace("\n", "\r\n").encode("utf-16")
    saved(MIXED.encode(), "a.txt"), saved(gzip.compress(other), "b é.gz")
    assert same_weights(train(data="a.txt"), train(data="b é.gz"))


@settings(max_examples=60)
@given(st.text("ae\u0301\u0323\u1100\u1161\u11a8\r\n😀", max_size=30), st.integers(1, 5))
def test_chunk_boundaries_change_nothing(cli, monkeypatch, text, size):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", size)
    assert read(cli, f"<{text}>".encode()).out == normalise(f"<{text}>\n")


@pytest.mark.parametrize("encoding", LEGACY)
def test_legacy_encodings_are_detected_and_announced(cli, encoding):
    text = "An English header.\n" * 5000 + LEGACY[encoding] * 20
    result = read(cli, text.encode(encoding))
    assert result.out == text and LEGACY[encoding][:20] in result.err


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_chinese_utf16_without_a_bom_gets_the_encoding_to_pass(cli, encoding):
    text = "".join(random.Random(0).choices(LEGACY["big5"].strip(), k=3000))
    cli("data", saved(text.encode(encoding))).refused(encoding)
    assert cli("data", "file.txt", "--text", "--encoding", encoding).out == f"{text}\n"


def test_an_ascii_start_too_long_for_the_detector_garbles_nothing(cli, monkeypatch):
    monkeypatch.setattr(textfile, "DETECTED_BYTES", 1000)
    for encoding in ("utf-8", "cp1251"):
        text = "An English header.\n" * 20_000 + LEGACY["cp1251"] * 20
        assert read(cli, text.encode(encoding)).out == text


@pytest.mark.parametrize("note", ["The café was shut.\n", "It’s late, and I can’t stay.\n"])
def test_a_short_windows_note_is_read(cli, note):
    assert read(cli, note.encode("cp1252")).out == note


def test_text_with_colour_codes_is_read_without_a_word(cli):
    for text in ("\x1b[31mred\x1b[0m\n" * 50, "\x1b[31mrosé\x1b[0m\n" * 50):
        result = read(cli, text.encode())
        assert (result.out, result.err) == (text, "")


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("madame_bovary.latin-1.txt", "latin-1"), ("rashomon.shift_jis.txt", "shift_jis")],
)
def test_real_legacy_files(cli, name, encoding):
    path = shared(f"encodings/{name}")
    assert (
        cli("data", path, "--text", "--raw").out.rstrip()
        == normalise(path.read_bytes().decode(encoding)).rstrip()
    )


@pytest.mark.parametrize("text", [MIXED, FRENCH, TEXT.replace("'", "’"), f"Café. {TEXT}"], ids=len)
@pytest.mark.parametrize("stray", [b"\xe9", b"\xc3", b"\x92", b"\xff"])
@pytest.mark.parametrize("more", [0, 1])
def test_utf8_with_a_stray_byte_is_refused_at_that_byte(cli, text, stray, more):
    good = text.encode()
    line = text.count("\n") + 1
    result = read(cli, good + stray + (b"\n" + good) * more)
    result.refused(f"line {line} ", f"byte {len(good)}", "utf-8:replace")


def test_a_flag_for_other_files_does_not_garble_broken_utf8(cli):
    read(cli, MIXED.encode() + b"\xe9\n", "--encoding=cp1252").refused("utf-8:replace")


@pytest.mark.parametrize(("note", "encoding"), [("Łódź\n", "cp1250"), ("ačiū\n", "cp1257")])
def test_a_doubtful_guess_is_refused_and_the_flag_settles_it(cli, note, encoding):
    cli("data", saved(note.encode(encoding)), "--text").refused("--encoding")
    assert cli("data", "file.txt", "--text", f"--encoding={encoding}").out == note


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("nuls", [4, 4000, 2_200_000])
def test_nuls_at_the_end_are_padding(cli, encoding, nuls):
    content = (FRENCH * 9).encode(encoding) + bytes(nuls)
    assert read(cli, content).out == FRENCH * 9


def test_a_file_of_nuls_and_a_binary_that_starts_with_words_are_still_refused(cli):
    for content in (bytes(5000), b"words" + bytes(200_000) + b"\1\2"):
        read(cli, content).refused("binary")


def test_a_broken_byte_can_be_passed(cli):
    good = (MIXED * 20).encode()
    cli("data", saved(good + b"\xe9\n" + good)).refused(f"byte {len(good)}")
    for handler, left in (("replace", "\ufffd"), ("ignore", "")):
        text = cli("data", "file.txt", "--text", f"--encoding=utf-8:{handler}").out
        assert text == f"{MIXED * 20}{left}\n{MIXED * 20}"


def test_a_stray_nul_does_not_make_a_text_binary(cli):
    assert read(cli, f"{MIXED}\0{MIXED}".encode()).out == f"{MIXED}\0{MIXED}"


def test_a_named_encoding_overrides_the_guess(cli):
    content = (FRENCH * 9).encode("latin-1")
    assert read(cli, content, "--encoding=cp1251").out == content.decode("cp1251")


def binaries():
    word, tar = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(word, "w") as archive:
        archive.writestr("word/document.xml", TEXT)
    with tarfile.open(fileobj=tar, mode="w:gz") as archive:
        archive.add("text.txt")
    return {
        "PDF": b"%PDF-1.7\n" + TEXT.encode(),
        "Word": word.getvalue(),
        "tar archive": tar.getvalue(),
        "binary": random.Random(0).randbytes(5000),
    }


def test_binaries_are_refused_by_name_and_skipped_in_a_folder(cli):
    Path("folder/deeper").mkdir(parents=True)
    for number, (kind, content) in enumerate(binaries().items()):
        cli("train", *flags(data=saved(content, f"folder/{number}.dat"))).refused(kind)
    cli("train", *flags(data="folder")).refused("no text")
    (
        saved(TEXT[:3000].encode(), "folder/a.txt"),
        saved(b"more", "folder/deeper/b"),
        saved(b"@", "folder/.x"),
    )
    result = cli("train", *flags(data="folder"))
    assert all(f"{number}.dat" in result.err for number in range(4))
    assert f"{len(TEXT[:3000].removesuffix(chr(10))) + 5:,} characters" in result.out
    cli("train", *flags(data=saved(gzip.compress(TEXT.encode())[:-30]))).refused("damaged", "gzip")


@pytest.mark.parametrize("length", [4, 9, 12, 17])
def test_too_short_a_text_gets_a_setting_that_works(cli, length):
    result = cli("train", *flags(data=saved(TEXT[:length].encode()), attention_window=0))
    result.refused(f"{length} characters", "block_size 16")
    cure = re.search(r"--(block|val)-.*(?=\.$)", result.err)[0].split()
    assert cli("train", *flags(data="file.txt", attention_window=0), *cure).status == 0


def test_with_an_attention_window_a_text_may_be_shorter_than_the_context():
    run = train(block_size=8192, attention_window=8, max_iters=20, batch_size=1, learning_rate=0.02)
    assert records(run)[-1]["val_loss"] < 0.9 * records(run)[0]["val_loss"]


def test_batch_tokens_sizes_a_batch_for_any_context_and_for_a_list():
    def shape(**values):
        task = load_task(tiny(**{"batch_size": 0, "batch_tokens": 512} | values))
        return tuple(task.windows(0, 1).shape)

    assert (shape(block_size=256), shape(block_size=32)) == ((2, 257), (16, 33))
    assert shape(block_size=32, batch_size=3) == (3, 33)
    names = "".join(f"name{number}\n" for number in range(100, 900))
    assert shape(task="lines", data=saved(names.encode()), block_size=4096) == (64, 9)
    with_a_freak = saved(f"{names}{'x' * 999}\n".encode())
    assert shape(task="lines", data=with_a_freak, block_size=4096)[0] == 2


def test_an_empty_file_is_refused(cli):
    cli("train", *flags(data=saved(b""))).refused("empty")


def test_more_than_65535_distinct_characters():
    text = "".join(
        map(chr, [*range(0x4E00, 0x9FFF), *range(0x20000, 0x2A6DF), *range(0xAC00, 0xD7A3)])
    )
    lm = chargpt.load(
        train(data=str(saved(text.encode())), n_embd=4, max_iters=1, val_fraction=0.001)
    )
    assert lm.tokenizer.vocab_size == len(text) > 65535
    task = load_task(lm.settings)
    assert lm.tokenizer.decode(task.val_ids[:].tolist()) == text[-len(task.val_ids) :]


def test_hongloumeng_has_its_4440_characters():
    assert len(stream.load_stream([TextFile(shared("hongloumeng.txt"))], "auto").alphabet) == 4440


def test_a_large_corpus_is_cached_until_its_content_changes(monkeypatch):
    def load():
        loaded = stream.load_stream([TextFile(Path("text.txt"))], "auto")
        assert isinstance(loaded.ids, np.memmap)
        return "".join(loaded.alphabet[index] for index in loaded.ids)

    monkeypatch.setattr(stream, "CACHE_FROM", 1000)
    assert load() == TEXT
    (cache,) = Path("cache/corpora").glob("*.ids")
    os.utime(cache, (0, 0))
    assert load() == TEXT and cache.stat().st_mtime == 0  # it was not written again
    before = os.stat("text.txt")
    saved(TEXT[::-1].encode(), "text.txt")
    os.utime("text.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load() == TEXT[::-1]
    (cache,) = Path("cache/corpora").glob("*.ids")
    os.truncate(cache, 10)
    assert load() == TEXT[::-1]
    for path, old, new in ((cache, b"\1", b"\2"), (cache.with_suffix(".json"), b'"e"', b'"#"')):
        path.write_bytes(path.read_bytes().replace(old, new, 1))
        assert load() == TEXT[::-1]


def test_an_epoch_of_windows_covers_the_text_once():
    windows = Windows(np.arange(1000), 10, seed=0)
    epochs = [windows.take(start, 99) for start in range(0, 990, 99)]
    assert all(len(set(epoch[:, 1:].flat)) == 990 for epoch in epochs)
    assert len({epoch.min() for epoch in epochs}) > 1
    assert (windows.take(90, 20) == np.concatenate(epochs)[90:110]).all()


@settings(max_examples=50)
@given(st.text())
def test_tokenizers_round_trip_normalised_text(text):
    text = normalise(text)
    for tokenizer in (Tokenizer([]).extended(text), ByteTokenizer()):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == "".join(map(tokenizer.stream_decoder(), ids)) == text
    words = WhitespaceTokenizer([]).extended(text.split())
    assert words.decode(words.encode(text)).split() == text.split()


def test_a_download_is_checked_and_cached(cli, monkeypatch):
    def offline(*_, **__):
        raise OSError("The network is down")

    words = "data", "builtin:tinyshakespeare", "--text"
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_, **__: io.BytesIO(TEXT.encode()))
    cli(*words).refused("sha256")
    digest = hashlib.sha256(TEXT.encode()).hexdigest()
    monkeypatch.setattr(locations, "TINY_SHAKESPEARE_SHA256", digest)
    assert cli(*words).out.strip() == TEXT.strip()
    monkeypatch.setattr(urllib.request, "urlopen", offline)
    assert cli(*words).out.strip() == TEXT.strip()
    Path("cache/tinyshakespeare.txt").write_text("damaged")
    cli(*words).refused("The network is down", "--data")


def test_a_list_is_split_learned_and_sampled_by_item(cli):
    items = ["anna", "bob", "carla"] * 30
    saved(b"ann\nbo", "held.txt")
    saved("\r\n\r\n".join(items).encode())
    values = {
        "data": "file.txt",
        "max_iters": 80,
        "batch_size": 16,
        "val_data": "held.txt",
        "dropout": 0,
    }
    assert cli("train", "--config=names", *flags(**values)).status == 0
    task = chargpt.load().training_task()
    assert (sorted(task.train_items), sorted(task.val_items)) == (sorted(items), ["ann", "bo"])
    sampled = cli(
        "sample", "--checkpoint=checkpoints/names/last.safetensors", "--seed=0", "--min-p=0.3"
    )
    assert set(sampled.out.splitlines()) == set(items) and "0 of 20" in sampled.err
    wild = cli("sample", "--seed=0", "--temperature=9", "--prompt=b")
    assert (
        f"{sum(item not in [*items, 'ann', 'bo'] for item in wild.out.splitlines())} of 20"
        in wild.err
    )
    score = cli("eval", "--data", saved(b"anna\nbob"), "--json").json
    assert score["tokens"] == 9  # each EOS counts
    cli("train", "--config=names").refused("--data")


def test_a_named_legacy_encoding_spares_the_unicode_files_beside_it(cli):
    Path("folder").mkdir()
    saved(FRENCH.encode() * 5, "folder/a"), saved(FRENCH.encode("utf-8-sig"), "folder/b")
    saved("café".encode("cp1252"), "folder/c")
    assert "cp1252" in cli("train", *flags(data="folder", encoding="cp1252")).err
    assert set(chargpt.load().tokenizer.tokens) == set(FRENCH)


def test_runs_inside_the_corpus_folder_are_not_corpus(cli):
    assert cli("train", *flags(data=".")).status == 0
    assert cli("train", "--resume", "--max-iters=8").status == 0
    assert "6,000 characters" in cli("train", *flags(data=".")).out


@pytest.mark.parametrize(("sound", "stray"), [("Zoë’s", 5), ("\ufffd" * 4, 1)])
def test_a_little_utf8_among_stray_bytes_is_not_read_as_another_encoding(cli, sound, stray):
    Path("a.txt").write_bytes(f"{sound} {TEXT}".encode() + b" caf\xe9 " * stray)
    cli("data", "a.txt", "--text").refused("utf-8:replace")
