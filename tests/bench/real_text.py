"""What random weights cannot show: speculation and tokenizing, on a real model."""

import os

from measure import Turns, seconds_of
from real_inputs import REAL_MODELS, real_model, write_manual

PASSAGE = (
    "The lighthouse at Skerry Point was built in 1874, after three cargo ships had run onto the reef in a single "
    "winter. Its tower is thirty-one metres tall and made of grey granite, which was brought from the mainland on flat "
    "barges. For almost a century, two keepers and their families lived in the cottages at its foot. They trimmed the "
    "wicks, polished the lens, and wrote down the weather every four hours. The lamp has been automatic since 1968, "
    "and the cottages are now rented to birdwatchers in the summer."
)
PROMPTS = {
    "quoting": [f"Repeat the following text exactly:\n\n{PASSAGE}"],
    "rewriting": [f"Rewrite this text, and fix its spelling mistakes:\n\n{PASSAGE.replace(' the ', ' teh ')}"],
    "prose": ["Tell a story about a lighthouse keeper.", "--temperature", 0.8, "--seed", 1],
}


def compare_speculation(programs, folder, peer, peer_model, rounds):
    """`peer_model` has SmolLM2's shape. The peer's rate does not depend on the weights."""
    model = folder / "real.qm"
    programs.pack(real_model("smollm2"), model, "int4wo-128")
    for name, prompt in PROMPTS.items():
        compare_prompt(programs, name, [model, "-p", *prompt, "-n", 128, "--device", "cpu"], peer, peer_model, rounds)


def compare_prompt(programs, name, flags, peer, peer_model, rounds):
    def rate(*more):
        result = programs.json("qrun", *flags, *more)
        return (len(result["tokens"]) - 1) / result["decode_s"]

    answer = programs.json("qrun", *flags)
    peer_rate = peer.at_its_best(peer_model, 0, len(answer["tokens"]), len(answer["prompt_tokens"]), 1)
    turns = Turns(rounds, on=rate, off=lambda: rate("--no-speculation"), peer=peer_rate)
    print(
        f"  {name:9} {turns.median('on'):6.1f} tok/s  {turns.ratio('on', 'off'):5.2f}x our plain rate, "
        f"{turns.ratio('on', 'peer'):5.2f}x {peer.name}'s; {answer['right_guesses']} of {answer['guesses']} guesses "
        f"were right, in {len(answer['tokens'])} tokens"
    )


def compare_tokenizing(programs, folder, rounds):
    text = write_manual(folder / "manual.txt")
    for name in REAL_MODELS:
        compare_tokenizer(programs, name, folder / "real.qm", text, rounds)


def compare_tokenizer(programs, name, model, text, rounds):
    """Ours is the whole command. Theirs is a new tokenizer's encoding alone, without offsets."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from tokenizers import Tokenizer

    def theirs():
        tokenizer = Tokenizer.from_file(str(real_model(name) / "tokenizer.json"))
        return seconds_of(tokenizer.encode_batch_fast, [text.read_text(encoding="utf-8")])

    programs.pack(real_model(name), model, "int4wo-128")
    command = ["qrun", model, "--tokenize", "--raw", "-f", text, "-t", 1]
    turns = Turns(rounds, ours=lambda: seconds_of(programs.run, *command), theirs=theirs)
    megabytes = text.stat().st_size / 1e6
    print(
        f"  {name:9} {megabytes / turns.median('ours'):6.1f} MB/s  "
        f"tokenizers {megabytes / turns.median('theirs'):5.1f} MB/s  {turns.ratio('theirs', 'ours'):5.2f}x"
    )
