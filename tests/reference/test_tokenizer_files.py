"""Tokenizers without a tokenizer.json, against sentencepiece, tiktoken and transformers; and whole chats with them."""

import json
import random
import shutil
import struct
import subprocess

import pytest
from checkpoints import llama_config, write_random_checkpoint
from sentencepiece import SentencePieceProcessor
from tokenizer_files import llama3_encoding, read_vectors, sentencepiece_model, tiktoken_model
from tokenizers import Tokenizer
from transformers import Qwen2Tokenizer

LANGUAGES = [
    "今天天气很好。我们去公园散步吧……好吗？！１２３",  # noqa: RUF001
    "吾輩は猫です。カタカナとﾊﾝｶｸ、한국어도 있습니다.",
    "Съешь же ещё этих булок. Καλημέρα κόσμε! Größe, cafe\u0301, İstanbul",
    "مرحبا بالعالم שלום עולם नमस्ते दुनिया สวัสดีชาวโลก Xin chào 👩🏽‍🚀",
    "<table><tr><td>a.b</td></tr></table><!-- x --->\n\tif (a--) {\r\n        return ```...```;\n}  ",
    "<s> </s><unk><0x41> <reserved_106><|endoftext|> ▁ ▁▁a\ufdd0\ufdd1\ufdd0\0",
]


@pytest.fixture
def pack_files(programs, tmp_path_factory):
    """Packs a tiny Llama beside these files."""

    def pack(*paths):
        folder = write_random_checkpoint(tmp_path_factory.mktemp("files"), llama_config(2, 2, 1, 1, 1, 2, True, 2, 2))
        for path in paths:
            shutil.copy(path, folder)
        programs.pack(folder, folder / "model.qm", "none")
        return folder / "model.qm"

    return pack


@pytest.fixture
def compare(build_dir):
    """Each text must get the library's ids, with special tokens left as text, and decode as the library decodes."""

    def check(model, texts, encode, decode=None):
        request = b"".join(struct.pack("<I", len(data)) + data for data in map(str.encode, texts))
        tool = build_dir / "tests/tools/encode_texts"
        results = json.loads(subprocess.run([tool, model], input=request, stdout=subprocess.PIPE, check=True).stdout)
        for text, result in zip(texts, results, strict=True):
            assert result["ids"] == encode(text), text
            assert not decode or bytes.fromhex(result["text"]).decode() == decode(result["ids"]), text

    return check


def sample_texts(data_dir, words):
    """The vectors, WikiText, several languages, and random mixtures of the vocabulary's words and any characters."""
    rng = random.Random(1)

    def draw():
        code = rng.randrange(rng.choice([0x80, 0x800, 0xD800, 0x20000]))
        if 0xD800 <= code < 0xE000 or rng.random() < 0.7:
            return rng.choice([rng.choice(words), rng.choice(words), " " * rng.randrange(20), rng.choice("\n'.-1")])
        return chr(code)

    texts = [text for text, _ in read_vectors(data_dir, "llama-spm")] + LANGUAGES
    texts += (data_dir / "wikitext2/wiki.test.raw").read_bytes().decode().splitlines(keepends=True)
    return texts + ["".join(draw() for _ in range(rng.randrange(40))) for _ in range(2000)]


@pytest.mark.parametrize("name", ["llama-2-7b", "baichuan2-7b"])
def test_real_sentencepiece_models(name, data_dir, pack_files, compare, tokenize):
    folder = data_dir / "models" / name
    library = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    model = pack_files(folder / "tokenizer.model", folder / "tokenizer_config.json")
    words = [library.id_to_piece(i).replace("▁", " ") for i in range(len(library))]
    compare(model, sample_texts(data_dir, words), library.encode, library.decode)
    assert tokenize(model, "Hello") == library.encode("Hello", add_bos=name == "llama-2-7b")


def test_random_sentencepiece_models(tmp_path, pack_files, compare):
    """With few letters and few scores, most merges tie, and user-defined pieces overlap."""
    rng = random.Random(2)

    def word(letters, shortest, longest):
        return "".join(rng.choices(letters, k=rng.randint(shortest, longest)))

    for _ in range(40):
        user_defined = sorted({word("ab▁é", 1, 4) for _ in range(rng.randrange(3))})
        longer = [word("ab▁é", 2, 5) if rng.random() < 0.03 else word("▁", 0, 2) + word("abé", 0, 3) for _ in range(40)]
        scores = {piece: rng.randrange(-3, 1) for piece in [*"ab▁é", *longer] if piece and piece not in user_defined}
        file = sentencepiece_model(scores, user_defined, rng.random() < 0.5, rng.random() < 0.5)
        (tmp_path / "tokenizer.model").write_bytes(file)
        texts = [word("aaabb  é▁日", 0, 30) for _ in range(200)]
        compare(pack_files(tmp_path / "tokenizer.model"), texts, SentencePieceProcessor(model_proto=file).encode)


def test_tiktoken(data_dir, tmp_path, pack_files, compare, tokenize):
    """Qwen2's vocabulary began as a tiktoken file, and shares its first 100,000 tokens with Llama 3's."""
    vocabulary = json.loads((data_dir / "models/qwen2.5-7b-instruct/vocab.json").read_bytes())
    (tmp_path / "tokenizer.model").write_bytes(tiktoken_model(sorted(vocabulary, key=vocabulary.get)[:128000]))
    library, model = llama3_encoding(tmp_path / "tokenizer.model"), pack_files(tmp_path / "tokenizer.model")
    words = [library.decode([i]) for i in range(0, 128000, 3)]
    compare(model, sample_texts(data_dir, words), library.encode_ordinary, library.decode)
    listed = json.loads((data_dir / "models/llama-3.2-3b-instruct/tokenizer_config.json").read_bytes())
    specials = listed["added_tokens_decoder"]
    assert tokenize(model, "".join(token["content"] for token in specials.values())) == [128000, *map(int, specials)]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "qwen2"])
def test_llama_cpp_vectors(name, data_dir, real_model, tmp_path, pack_files, compare):
    if name == "gpt-2":
        paths = Tokenizer.from_file(str(real_model("gpt2") / "tokenizer.json")).model.save(str(tmp_path))
    elif name == "qwen2":
        paths = qwen_files(data_dir)
    else:
        paths = [data_dir / "models/llama-2-7b/tokenizer.model"]
    vectors = dict(read_vectors(data_dir, name))
    compare(pack_files(*paths), list(vectors), vectors.get)


def qwen_files(data_dir, settings="qwen2.5-7b-instruct"):
    pair = [data_dir / "models/qwen2.5-7b-instruct" / name for name in ("vocab.json", "merges.txt")]
    return [*pair, data_dir / "models" / settings / "tokenizer_config.json"]


def test_a_qwen3_chat(data_dir, pack_files, programs, tokenize):
    model = pack_files(*qwen_files(data_dir, "qwen3-30b-a3b"))
    library = Qwen2Tokenizer.from_pretrained(model.parent)
    text = "<think><|im_end|> ".join(LANGUAGES)
    assert tokenize(model, text) == library.encode(text)
    user = {"role": "user", "content": LANGUAGES[2]}
    for options, messages, variables in [
        ([], [user], {}),
        (["--system", "Be brief."], [{"role": "system", "content": "Be brief."}, user], {}),
        (["--var", "enable_thinking=false"], [user], {"enable_thinking": False}),
    ]:
        expected = library.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]
        assert programs.json("qrun", model, "--tokenize", "-p", user["content"], *options) == expected
