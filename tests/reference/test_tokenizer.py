"""qrun's token ids against those of `tokenizers.Tokenizer.from_file`, and against llama.cpp's test vectors."""

import functools
import random
import unicodedata

import pytest
from tokenizer_files import read_vectors
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SURROGATES = range(0xD800, 0xE000)


def then_bytes(*steps, add_prefix_space=False):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([*steps, byte_level])


def save_qwen2(folder, path):
    """Qwen2's tokenizer.json, from the older pair of files that the public data has."""
    tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = then_bytes(pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated"))
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(path))
    return path


@pytest.fixture(scope="module")
def loaded():
    return {}


@pytest.fixture
def family(request, loaded, tmp_path, pack_tokenizer, tokenize):
    """The library's tokenizer for the family named by the parameter, and a function that encodes with ours."""
    name = request.param
    if name not in loaded:
        if name == "llama2":
            path = request.getfixturevalue("data_dir") / "models/llama-2-7b/tokenizer.json"
        elif name == "qwen2":
            folder = request.getfixturevalue("data_dir") / "models/qwen2.5-7b-instruct"
            path = save_qwen2(folder, tmp_path / "tokenizer.json")
        else:
            path = request.getfixturevalue("real_model")(name) / "tokenizer.json"
        loaded[name] = Tokenizer.from_file(str(path)), pack_tokenizer(path)
    library, packed = loaded[name]
    return library, functools.partial(tokenize, packed)


every_family = pytest.mark.parametrize("family", ["smollm2", "gpt2", "llama2", "qwen2"], indirect=True)


def assert_same_ids(library, encode, text):
    """Shows the first difference alone: pytest would take minutes to compare such lists."""
    ours, theirs = encode(text), library.encode_batch_fast([text])[0].ids
    if ours != theirs:
        at = next(i for i, (a, b) in enumerate(zip([*ours, -1], [*theirs, -1], strict=False)) if a != b)
        near = slice(max(at - 8, 0), at + 8)
        assert [library.id_to_token(i) for i in ours[near]] == [library.id_to_token(i) for i in theirs[near]]


@every_family
def test_wikitext(family, data_dir):
    assert_same_ids(*family, (data_dir / "wikitext2/wiki.test.raw").read_bytes().decode())


@every_family
def test_random_unicode(family):
    library, encode = family
    rng = random.Random(1)
    parts = [" ", "  ", "\n", "\r\n", "'s", "'LL", "the", "123", "▁"]
    parts += [token.content for token in library.get_added_tokens_decoder().values()]

    def draw():
        code = rng.randrange(rng.choice([0x80, 0x800, 0x10000, 0x20000, 0x34000, 0x110000]))
        return rng.choice(parts) if code in SURROGATES or rng.random() < 0.3 else chr(code)

    assert_same_ids(library, encode, "".join(draw() for _ in range(100_000)))


@pytest.mark.parametrize(
    ("family", "vectors", "prefix"),
    [("gpt2", "gpt-2", []), ("llama2", "llama-spm", [1]), ("qwen2", "qwen2", [])],
    indirect=["family"],
)
def test_llama_cpp_vectors(family, vectors, prefix, data_dir):
    _, encode = family
    for text, ids in read_vectors(data_dir, vectors):
        assert encode(text) == prefix + ids, text


@pytest.mark.parametrize("family", ["gpt2"], indirect=True)
def test_invalid_utf8_is_encoded_as_its_bytes(family):
    library, encode = family
    spelling = "".join(library.id_to_token(i) for i in encode(b"caf\xe9 \xff\x00\xf0"))
    assert spelling == "caféĠÿĀð"


@pytest.fixture
def check_every_character(tmp_path, pack_tokenizer, tokenize):
    """Compares a tokenizer with no merges, whose ids show every cut, on `frame` of each character of planes 0 to 3."""

    def check(frame, pre_tokenizer=None, normalizer=None, added=()):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        library = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
        library.pre_tokenizer = pre_tokenizer or then_bytes()
        library.normalizer = normalizer
        library.add_tokens(list(added))
        path = tmp_path / "tokenizer.json"
        library.save(str(path))
        text = "".join(frame(chr(code)) for code in range(0x34000) if code not in SURROGATES)
        assert_same_ids(library, functools.partial(tokenize, pack_tokenizer(path)), text)

    return check


def test_categories_of_every_character(check_every_character):
    """Each class removes its own number of the dots that follow."""
    classes = [r"\s", r"\p{Lu}", r"\p{Ll}", r"\p{L}", r"\p{M}", r"\p{N}", r"\p{P}", r"\p{S}"]
    pattern = "|".join(rf"{name}\.{{{dots}}}" for dots, name in enumerate(classes, 1))
    split = pre_tokenizers.Split(Regex(pattern), "removed")
    check_every_character(lambda character: character + "........", then_bytes(split))


def test_digits_of_every_character(check_every_character):
    digits = then_bytes(pre_tokenizers.Digits(individual_digits=True), add_prefix_space=True)
    check_every_character(lambda character: character + "a", digits)


def test_nfc_of_every_character(check_every_character):
    def frame(character):
        return f"a{character}\u0334\u0301{character} {unicodedata.normalize('NFD', character)}"

    check_every_character(frame, normalizer=normalizers.NFC())


def test_word_boundary_of_every_character(check_every_character):
    check_every_character(lambda character: character + "<w>.", added=[AddedToken("<w>", single_word=True)])
