"""Writes the data of this folder. Run it, with tests/pylib on PYTHONPATH, after changing a variant or a text.

byte_level.json and sentencepiece.json are small tokenizers. Each variant in cases.json replaces some of the top-level
members of one of them, and some of its model's. It lists the library's ids for each text: `ids` as plain text, and
`chat_ids`, where they differ, with no post-processor and with special tokens left as text.

record_folders.py, which this runs, writes the rest.
"""

import json
from pathlib import Path

import record_folders
from tokenizer_files import LLAMA3_PATTERN
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

FOLDER = Path(__file__).parent
VOCABULARY = 400
CORPUS = [
    "The packer's tiles hold the weights, and the runner reads the tiles; it's then that they're unpacked.",
    "In 2024 there were 1234567 tokens in the café,   and 20 more in the caf\n\n  aaaa aaaa!!! a.b a.b 日本語",
    "THE END... I'LL stop here: 12 34 1234 x2 x2 <b> </b>\t\t",
]

PROSE = ["", " ", "the tiles", " The runner's aaaaaaa!!!", "I'LL   stop\n\n  here\t\t", "x2 1234567", "café 日本 🦙"]
SPECIALS = ["<s>the</s>", " <s> the <s><s>", "<s <\ufdd0s> \ufdd0\ufdd0<s>\ufdd0"]
SEPARATORS = [" the  a.b ", "a..b. the", "."]
# U+180E is no space; U+1C89 and U+13460 are letters, and U+10D40 a digit, since Unicode 16; U+11DE0 since 17.
NEW_UNICODE = ["a \u180e b", "\u1c89's \U00013460's \U00040000's", "\U00010d40's \U00011de0's"]
# Composition, ordering, Hangul, and a mark (U+1DF6) that is too new for the library to order.
DENORMAL = ["cafe\u0301 \u212a", "a\u0301\u0323\u0334", "\u1100\u1161\u11a8 \uac00\u11a7", "a\u1df6\u0323"]


def sequence(key, *components):
    return {"type": "Sequence", key: list(components)}


def byte_level(add_prefix_space=False, use_regex=True):
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def before_bytes(component, use_regex=False):
    return {"pre_tokenizer": sequence("pretokenizers", component, byte_level(use_regex=use_regex))}


def split(pattern, behavior="Isolated", invert=False):
    return before_bytes({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert})


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def metaspace(scheme, splits):
    component = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}
    return {"normalizer": None, "pre_tokenizer": component}


def added(first_id, *tokens):
    """Each token is its content and the names of the flags that are set."""
    flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    return [
        {"id": first_id + i, "content": content} | {flag: flag in chosen for flag in flags}
        for i, (content, *chosen) in enumerate(tokens)
    ]


def template(*items):
    def entry(name):
        return {"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}}

    tokens = {name: {"id": name, "ids": [i], "tokens": [name]} for i, name in [(1, "<s>"), (2, "</s>")]}
    return {"type": "TemplateProcessing", "single": [entry(i) for i in items], "pair": [], "special_tokens": tokens}


def train(pre_tokenizer, alphabet=(), reserved=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    specials = ["<unk>", "<s>", "</s>", *reserved]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=specials, initial_alphabet=list(alphabet), show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    result = json.loads(tokenizer.to_str())
    return result | {"added_tokens": result["added_tokens"][:3]}


def make_bases():
    bytes_base = train(pre_tokenizers.ByteLevel(use_regex=False), alphabet=pre_tokenizers.ByteLevel.alphabet())
    bytes_base |= {"pre_tokenizer": byte_level(), "decoder": byte_level()}
    pieces_base = train(pre_tokenizers.Metaspace(), reserved=[f"<0x{byte:02X}>" for byte in range(256)])
    pieces_base["model"] |= {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    pieces_base |= {
        "normalizer": sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")),
        "pre_tokenizer": None,
        "post_processor": template("<s>", "A"),
        "decoder": sequence("decoders", replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip),
    }
    return {"byte_level": bytes_base, "sentencepiece": pieces_base}


def tiny_model(tokens, merges, **options):
    model = {"vocab": {token: i for i, token in enumerate(tokens.split())}, "merges": merges}
    return {"added_tokens": [], "post_processor": None, "model": model | options}


def byte_level_variants():
    yield "gpt2", {}, PROSE + SPECIALS + NEW_UNICODE
    yield "prefix space", {"pre_tokenizer": byte_level(add_prefix_space=True)}, PROSE + SPECIALS
    for one_by_one in (True, False):
        digits = before_bytes({"type": "Digits", "individual_digits": one_by_one}, use_regex=True)
        yield f"digits {one_by_one}", digits, ["x2 1234 in 2024", *NEW_UNICODE]
    frame = sequence("processors", byte_level(), template("<s>", "A", "</s>", "</s>"))
    yield "llama3", split({"Regex": LLAMA3_PATTERN}) | {"post_processor": frame}, PROSE + NEW_UNICODE
    yield "nfc", {"normalizer": {"type": "NFC"}}, DENORMAL
    for behavior in ("Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"):
        yield f"{behavior}", split({"Regex": r"[\s.]"}, behavior), SEPARATORS
        yield f"{behavior} inverted", split({"String": "."}, behavior, invert=True), SEPARATORS
    yield "empty matches", split({"Regex": "a*"}, "MergedWithNext"), ["the aaaa café"]
    tokens = [("<l>", "lstrip"), ("<r>", "rstrip"), ("word", "single_word"), ("<l>>",), ("   ",)]
    texts = ["a \u2003<l> b <r> \n c", "<r>  <l>>", "word words _word éword -word.", "<r>     a <l"]
    yield "added", {"added_tokens": added(VOCABULARY, *tokens)}, texts
    tokens = [("<K>", "normalized", "special"), ("e\u0301!", "normalized"), ("<;>", "special"), ("※", "special")]
    texts = ["a<K>b", "<\u212a>", "<K>\u0338 <\u212a>", "é! e\u0301!", "<;> <\u037e>", "※※\ufdd0※"]
    yield "normalized added", {"normalizer": {"type": "NFC"}, "added_tokens": added(VOCABULARY, *tokens)}, texts
    for ignore in (True, False):
        yield f"ignore_merges {ignore}", tiny_model("a b ab aba", ["a b"], ignore_merges=ignore), ["aba", "abab"]
    yield "missing bytes", tiny_model("! !!", ["#version: 0.2", "! !"]), ["!\x04!", "a"]
    yield "merge order", tiny_model("a b c ab bc aa abc", ["ab c", "a b", "b c", "a a", "a b"]), ["abc", "aaaaab"]


def sentencepiece_variants():
    yield "llama2", {}, PROSE + SPECIALS + ["▁the ▁ tiles"]
    for scheme in ("always", "first", "never"):
        for splits in (True, False):
            yield f"metaspace {scheme} {splits}", metaspace(scheme, splits), ["the  tiles", " the<s>the</s> the"]
    tokens = added(1, ("<s>", "normalized", "special"), ("</s>", "normalized", "special"))
    yield "normalized specials", {"added_tokens": tokens}, SPECIALS
    for fuse in (True, False):
        yield f"fuse_unk {fuse}", {"model": {"byte_fallback": False, "fuse_unk": fuse}}, ["a🦙🦙a🦙"]
    spaces = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    gemma = {"normalizer": replace(" ", "▁"), "pre_tokenizer": spaces}
    gemma["decoder"] = sequence("decoders", replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"})
    yield "gemma", gemma | {"added_tokens": added(VOCABULARY, ("\n\n\n",), ("▁▁▁",))}, [*PROSE, "▁▁▁ a\n\n\n"]
    yield "partial fallback", tiny_model("<unk> ▁ a <0x62>", []), ["acba", "cc"]
    yield "merge across a space", tiny_model("<unk> ▁ a a▁", [["a", "▁"]]), ["a a"]
    yield "merge across a gap", tiny_model("▁ ▁▁", [["▁", "▁"]], unk_token=None), ["a a"]


def record(base, changes, texts):
    description = base | changes | {"model": base["model"] | changes.get("model", {})}
    tokenizer = Tokenizer.from_str(json.dumps(description))
    for text in texts:
        tokenizer.encode_special_tokens = False
        ids = tokenizer.encode(text).ids
        tokenizer.encode_special_tokens = True
        chat_ids = tokenizer.encode(text, add_special_tokens=False).ids
        yield {"text": text, "ids": ids} | ({"chat_ids": chat_ids} if chat_ids != ids else {})


def main():
    bases = make_bases()
    lines = []
    for base, variants in (("byte_level", byte_level_variants()), ("sentencepiece", sentencepiece_variants())):
        (FOLDER / f"{base}.json").write_text(json.dumps(bases[base]) + "\n")
        for name, changes, texts in variants:
            cases = list(record(bases[base], changes, texts))
            lines.append(json.dumps({"name": name, "base": base, "changes": changes, "cases": cases}))
    (FOLDER / "cases.json").write_text('{"variants": [\n' + ",\n".join(lines) + "\n]}\n")
    record_folders.write_all(FOLDER, bases, PROSE + DENORMAL[:1] + NEW_UNICODE[:1])


if __name__ == "__main__":
    main()
