import json
import pickle
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from mpcore.data import Tokenizer, load_tokenizer, resolve_tokenizer
from mpcore.data.preprocess import write_token_files
from mpcore.errors import DataError
from tests.data.helpers import END, save, train_bpe, write_jsonl, write_source

TEXT = "JSON objects and café 中文, 12345 of them\n"


@pytest.fixture
def bpe(tmp_path):
    return load_tokenizer(save(train_bpe(), tmp_path / "bpe"))


def preprocessed(folder, name, tokenizer):
    return write_token_files([write_jsonl(folder / "in.jsonl", [TEXT])], str(folder / name), tokenizer).prefix


@given(st.text())
def test_bytes_round_trip_and_never_give_the_end_of_text(text):
    tokenizer = load_tokenizer("bytes")
    [ids] = tokenizer.encode([text])
    assert ids.tolist() == list(text.encode()) and tokenizer.end_of_text not in ids
    assert tokenizer.decode([*ids, tokenizer.end_of_text]) == text


def test_padding_truncation_and_templates_do_not_apply(tmp_path):
    backend = train_bpe()
    expected = [backend.encode(text).ids for text in (TEXT, "a")]
    backend.enable_truncation(3)
    backend.enable_padding(length=64)
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 1)])
    assert [ids.tolist() for ids in load_tokenizer(save(backend, tmp_path / "t")).encode([TEXT, "a"])] == expected


def test_special_token_in_text_stays_text_in_every_copy(bpe):
    for tokenizer in (bpe, Tokenizer.from_files("copy", bpe.files()), pickle.loads(pickle.dumps(bpe))):
        [ids] = tokenizer.encode([f"a{END}b"])
        assert tokenizer.end_of_text == 1 and 1 not in ids
        assert tokenizer.decode(ids) == f"a{END}b"


def test_a_prompt_has_its_beginning_and_its_special_tokens_but_no_end(tmp_path):
    backend = train_bpe()
    specials = [("<pad>", 0), (END, 1)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"<pad> $A {END}", special_tokens=specials)
    backend.enable_truncation(3)
    tokenizer = load_tokenizer(save(backend, tmp_path / "t"))
    assert tokenizer.encode_prompt(f"a{END}b{END}") == [0, backend.token_to_id("a"), 1, backend.token_to_id("b"), 1]
    assert tokenizer.encode_prompt("") == [0]
    assert 1 not in tokenizer.encode([END])[0]


@pytest.mark.parametrize("declared", ["<pad>", {"content": "<pad>"}])
def test_declared_end_of_text_wins(tmp_path, declared):
    folder = save(train_bpe(), tmp_path / "t", eos_token=declared)
    assert load_tokenizer(folder).end_of_text == load_tokenizer(f"{folder}/tokenizer.json").end_of_text == 0


def test_fingerprint_follows_the_ids_not_the_file(bpe, tmp_path):
    spelled = json.loads(bpe.files()["tokenizer.json"]) | {"decoder": None}
    spelled["pre_tokenizer"]["trim_offsets"] = False
    spelled["model"]["merges"] = [" ".join(pair) for pair in spelled["model"]["merges"]]
    (tmp_path / "other.json").write_text(json.dumps(spelled, indent=7, sort_keys=True), "utf-8-sig")
    assert load_tokenizer(str(tmp_path / "other.json")).fingerprint == bpe.fingerprint
    lowered, extended = train_bpe(), train_bpe()
    lowered.normalizer = tokenizers.normalizers.Lowercase()
    extended.add_tokens(["novel"])
    spelled["model"]["merges"].pop()
    others = [{"tokenizer.json": text.encode()} for text in (lowered.to_str(), extended.to_str(), json.dumps(spelled))]
    assert len({Tokenizer.from_files("x", files).fingerprint for files in (bpe.files(), {}, *others)}) == 5


def test_unusable_tokenizers_are_named(tmp_path):
    (tmp_path / "cut.json").write_text('{"model": ')
    for name, message in ((tmp_path, "no tokenizer.json"), ("./typo", "not exist"), (tmp_path / "cut.json", "be read")):
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            load_tokenizer(str(name))
    endless = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    with pytest.raises(DataError, match="eos_token"):
        preprocessed(tmp_path, "out", load_tokenizer(save(endless, tmp_path / "t")))


def test_hub_id_is_downloaded(bpe, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"org/model": bpe.name}[name])
    assert load_tokenizer("org/model").files() == bpe.files()
    with pytest.raises(DataError, match="org/typo is not a path"):
        load_tokenizer("org/typo")


@pytest.mark.parametrize("name", ["tokenizers/typo", "./typo", "a/b/c", "typo.json", "~no such user/x", ""])
def test_a_mistyped_path_is_never_sent_to_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("the hub was asked"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokenizers").mkdir()
    with pytest.raises(DataError, match=f"'{name}' does not exist"):
        load_tokenizer(name)


def test_resolution_order(bpe, tmp_path):
    recorded, plain = preprocessed(tmp_path, "out", bpe), write_source(tmp_path / "plain", range(9))
    inherited = Tokenizer.from_files("inherited", bpe.files() | {"tokenizer_config.json": b"{}"})
    assert resolve_tokenizer(bpe.name, inherited, [recorded]).name == bpe.name
    assert resolve_tokenizer(None, inherited, [recorded, "demo"]) is inherited
    Path(bpe.name, "tokenizer.json").unlink()
    assert resolve_tokenizer(None, None, ["demo", plain, f"{recorded}.bin"]).files() == bpe.files()
    assert resolve_tokenizer(None, None, [plain, "demo"]).name == "bytes"
    assert resolve_tokenizer(None, None, [plain]) is None


def test_known_mismatch_names_both_sides(bpe, tmp_path):
    first, second = preprocessed(tmp_path, "first", bpe), preprocessed(tmp_path, "second", load_tokenizer("bytes"))
    for arguments, message in (
        (("bytes", bpe, []), "data.tokenizer.*init_from"),
        (("bytes", None, [first]), "data.tokenizer.*first"),
        ((None, bpe, [first, second]), "init_from.*second"),
        ((None, None, [first, second]), "first.*second"),
    ):
        with pytest.raises(DataError, match=message):
            resolve_tokenizer(*arguments)


def test_stale_record_is_unknown_and_damaged_one_is_refused(bpe, tmp_path):
    prefix = preprocessed(tmp_path, "out", bpe)
    write_source(prefix, range(9))
    assert resolve_tokenizer(None, None, [prefix]) is None
    Path(f"{prefix}.tokenizer.zip").write_bytes(b"PK")
    with pytest.raises(DataError, match=r"out\.tokenizer\.zip"):
        resolve_tokenizer(None, None, [prefix])
