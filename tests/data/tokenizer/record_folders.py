"""Records folders.json, and the tokenizer files that it names, from sentencepiece, tiktoken and transformers.

Each folder has a `model_type`, `files` to copy from here, and `settings`, which are JSON files. Its `cases` give a
text's `ids`, and what the library decodes them to. Its `chats` give the ids that the makers' code builds from the
encoded parts of a conversation.
"""

import json
import random
import shutil
import tempfile
from pathlib import Path

import tokenizer_files
from sentencepiece import SentencePieceProcessor
from transformers import GPT2Tokenizer, Qwen2Tokenizer

TURNS = [("user", " the tiles\n"), ("assistant", " <s>Hold them. "), ("user", "<r192> a</s><|eot_id|> \ufdd1\ufdd0")]
CONVERSATIONS = [system + TURNS[:count] for system in ([], [("system", " Be the packer.")]) for count in (1, 3)]


def write_files(here, bases):
    model = bases["byte_level"]["model"]
    (here / "vocab.json").write_text(json.dumps(model["vocab"]) + "\n")
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (here / "merges.txt").write_text("\n".join(lines), encoding="utf-8")
    (here / "ranks.model").write_bytes(tokenizer_files.tiktoken_model(list(model["vocab"])[3:]))

    pieces = [piece for piece in bases["sentencepiece"]["model"]["vocab"] if piece == "<" or "<" not in piece]
    scores = {piece: -rank for rank, piece in enumerate(pieces)} | {"▁▁": -1e9, "▁▁▁": -1e9, "▁▁▁▁": -1e9}
    (here / "fallback.model").write_bytes(tokenizer_files.sentencepiece_model(scores, ["<b>", "▁x2▁"], True))
    rng = random.Random(1)
    user_defined = [*(f"<r{i}>" for i in range(194)), ".", "...", "!!"]
    tied = {piece: rng.randrange(-2, 2) for piece in [*pieces, "aaa", "a▁", "▁▁"] if piece not in user_defined}
    (here / "ties.model").write_bytes(tokenizer_files.sentencepiece_model(tied, user_defined, dummy_prefix=False))


def cases(texts, encode, decode):
    return [{"text": text, "ids": encode(text), "decoded": decode(encode(text))} for text in texts]


def chats(build, **more):
    return [{"messages": messages, "ids": build(messages), **more} for messages in CONVERSATIONS]


def sentencepiece_folders(here, texts):
    texts = [*texts, "x2 x2<b> </b>", "a.... a a  a", "     the     "]
    llama = SentencePieceProcessor(model_file=str(here / "fallback.model"))
    files = {"tokenizer.model": "fallback.model"}

    def llama2_chat(messages):
        contents = [content for _, content in messages]
        if messages[0][0] == "system":
            contents[:2] = [f"<<SYS>>\n{contents[0]}\n<</SYS>>\n\n{contents[1]}"]
        ids = []
        for question, answer in zip(contents[::2], contents[1::2], strict=False):
            ids += llama.encode(f"[INST] {question.strip()} [/INST] {answer.strip()} ", add_bos=True, add_eos=True)
        return ids + llama.encode(f"[INST] {contents[-1].strip()} [/INST]", add_bos=True)

    recorded = cases(texts, lambda text: llama.encode(text, add_bos=True), llama.decode)
    yield {"name": "llama2", "model_type": "meta", "files": files, "cases": recorded, "chats": chats(llama2_chat)}

    def aria_chat(messages):
        text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in messages)
        return llama.encode(text + "<|im_start|>assistant\n")

    settings = {"tokenizer_config.json": {"add_bos_token": False, "add_eos_token": True}}
    recorded = cases(texts[:3], lambda text: llama.encode(text, add_eos=True), llama.decode)
    aria = {"name": "aria", "model_type": "aria", "files": files, "settings": settings}
    yield aria | {"cases": recorded, "chats": chats(aria_chat)}

    tied = SentencePieceProcessor(model_file=str(here / "ties.model"))
    # What the makers would take for a turn's token must stay text, as it does where the model has no such piece.
    plain = SentencePieceProcessor(model_proto=(here / "ties.model").read_bytes().replace(b"<r192>", b"<x192>"))

    def baichuan_chat(messages):
        openers = {"system": [], "user": [195], "assistant": [196]}
        return [token for role, content in messages for token in openers[role] + plain.encode(content)] + [196]

    recorded = cases([*texts, "<r1><r10>a"], tied.encode, lambda ids: tied.decode([i for i in ids if i]))
    baichuan = {"name": "baichuan", "model_type": "baichuan", "files": {"tokenizer.model": "ties.model"}}
    yield baichuan | {"cases": recorded, "chats": chats(baichuan_chat)}


def tiktoken_folder(here, texts):
    library = tokenizer_files.llama3_encoding(here / "ranks.model")
    text_ids, special = library.encode_ordinary, library.encode_single_token
    bos = special("<|begin_of_text|>")

    def header(role):
        return [special("<|start_header_id|>"), *text_ids(role), special("<|end_header_id|>"), *text_ids("\n\n")]

    def llama3_chat(messages):
        turns = ([*header(role), *text_ids(content.strip()), special("<|eot_id|>")] for role, content in messages)
        return [bos, *(token for turn in turns for token in turn), *header("assistant")]

    def decode(ids):
        return library.decode([token for token in ids if token < bos])

    recorded = cases(
        [*texts, "a<|eot_id|> b"], lambda text: [bos, *library.encode(text, allowed_special="all")], decode
    )
    files = {"tokenizer.model": "ranks.model"}
    return {"name": "llama3", "model_type": "meta", "files": files, "cases": recorded, "chats": chats(llama3_chat)}


def pair_folder(here, texts, name, model_type, library_class, settings):
    files = {file: file for file in ("vocab.json", "merges.txt")}
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            shutil.copy(here / file, folder)
        for file, content in settings.items():
            (Path(folder) / file).write_text(json.dumps(content))
        library = library_class.from_pretrained(folder)
    texts = [*texts, "<s>a</s> <unk>", "a <x> b<y>c <z>"]
    recorded = cases(texts, library.encode, lambda ids: library.decode(ids, skip_special_tokens=True))
    return library, {"name": name, "model_type": model_type, "files": files, "settings": settings, "cases": recorded}


def pair_folders(here, texts):
    roles = {"bos_token": "</s>", "eos_token": {"content": "</s>", "__type": "AddedToken"}, "unk_token": "</s>"}
    settings = {"tokenizer_config.json": roles | {"add_bos_token": True}}
    yield pair_folder(here, texts, "opt", "opt", GPT2Tokenizer, settings)[1]

    settings = {
        "tokenizer_config.json": roles | {"add_prefix_space": True},
        "special_tokens_map.json": {"unk_token": "<unk>", "additional_special_tokens": ["<z>"]},
        "added_tokens.json": {"<x>": 400, "<y>": 401},
    }
    yield pair_folder(here, texts[:4], "older files", "gpt2", GPT2Tokenizer, settings)[1]

    listed = {"400": {"content": "<x>", "lstrip": True, "special": True}, "401": {"content": "<y>", "special": False}}
    config = {"added_tokens_decoder": listed, "bos_token": "<s>", "eos_token": "</s>", "unk_token": None}
    config |= {"pad_token": "</s>", "tokenizer_class": "Qwen2Tokenizer"}
    yield pair_folder(here, texts, "qwen2", "llama", Qwen2Tokenizer, {"tokenizer_config.json": config})[1]

    settings = {"tokenizer_config.json": config, "generation_config.json": {"sequence_template": "instruct"}}
    library, hunyuan = pair_folder(here, [], "hunyuan", "hunyuan_image_3_moe", Qwen2Tokenizer, settings)

    def encode_apart(parts):
        return [1, *(token for part in parts for token in library.encode(part, split_special_tokens=True))]

    def instruct(messages, opening=""):
        frames = {"system": ("", "{}"), "user": ("User: ", "{}"), "assistant": ("Assistant: ", "<answer>{}</answer>")}
        parts = [part for role, text in messages for part in (frames[role][0], frames[role][1].format(text), "\n\n")]
        return encode_apart([*parts, "Assistant: " + opening])

    recorded = chats(instruct) + chats(lambda messages: instruct(messages, "<think>"), variables={"bot_task": "think"})
    pretrain = {"sequence_template": "pretrain"}
    recorded += chats(lambda messages: encode_apart(text for _, text in messages), variables=pretrain)
    yield hunyuan | {"chats": recorded}


def write_all(here, bases, texts):
    write_files(here, bases)
    folders = [*sentencepiece_folders(here, texts), tiktoken_folder(here, texts), *pair_folders(here, texts)]
    lines = (f'"{folder.pop("name")}": {json.dumps(folder)}' for folder in folders)
    (here / "folders.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
