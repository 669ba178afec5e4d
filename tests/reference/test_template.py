"""The chat template interpreter against transformers' own rendering."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

CASES = json.loads((Path(__file__).parents[1] / "data/template/cases.json").read_text(encoding="utf-8"))


def reference(template, variables):
    """What transformers renders, or None if it fails."""
    rest = {name: value for name, value in variables.items() if name != "messages"}
    try:
        return render_jinja_template([variables["messages"]], chat_template=template, **rest)[0][0]
    except Exception:
        return None


@pytest.fixture
def ours(build_dir):
    """Renders (template, variables) pairs, each to {"output": ...} or {"error": ...}."""

    def render(jobs):
        request = json.dumps([{"template": template, "variables": variables} for template, variables in jobs])
        tool = build_dir / "tests/tools/render_template"
        return json.loads(subprocess.run([tool], input=request.encode(), stdout=subprocess.PIPE, check=True).stdout)

    return render


def test_the_unit_tests_expect_what_jinja_does():
    for case in CASES["renders"]:
        assert reference(case["template"], CASES["variables"]) == case["output"], case
    for case in CASES["fails"]:
        assert reference(case["template"], CASES["variables"]) is None, case
    for case in CASES["refused"]:
        assert reference(case["template"], CASES["variables"]) is not None, case


def conversations():
    turns = [
        {"role": "user", "content": "  Héllo, {{ 世界 }}\r\n🙂\u3000"},
        {"role": "assistant", "content": "<think>\nA greeting.\n</think>\n\nHi!\n"},
        {"role": "user", "content": 'Add "1" and <2>.'},
        {"role": "assistant", "content": "3"},
        {"role": "user", "content": ""},
    ]
    call = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2.5}}}
    tool_use = [
        turns[2],
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "3.5", "tool_call_id": call["id"]},
    ]
    parameters = {"type": "object", "properties": {"a": {"type": "number"}}, "required": []}
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds é", "parameters": parameters}}]
    options = [{"add_generation_prompt": False}, {}, {"enable_thinking": False}, {"tools": tools}]
    for system in ([], [{"role": "system", "content": " Be brief.\n"}]):
        for messages in (turns[:1], turns[:2], turns[:3], turns, tool_use):
            for option in options:
                common = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
                yield {"messages": system + messages, **common, **option}


def check_real_template(ours, template):
    jobs = [(template, variables) for variables in conversations()]
    before = [reference(*job) for job in jobs]
    assert any(before)
    for job, result, expected in zip(jobs, ours(jobs), before, strict=True):
        # A template may print the date, and midnight may have passed.
        assert result.get("output") == expected or result.get("output") == reference(*job), (job, result)


def template_of(config_path):
    return json.loads(config_path.read_text(encoding="utf-8")).get("chat_template")


def test_smollm2(ours, real_model):
    check_real_template(ours, template_of(real_model("smollm2") / "tokenizer_config.json"))


def test_public_templates(ours, data_dir):
    templates = [path.read_text(encoding="utf-8") for path in sorted(data_dir.glob("templates/*.jinja"))]
    templates += filter(None, map(template_of, sorted(data_dir.glob("models/*/tokenizer_config.json"))))
    assert templates
    for template in templates:
        check_real_template(ours, template)


# A grammar: each capital letter in a rule stands for an integer, a number, a string, a list or any value.
RULES = {
    "I": "0; 1; 2; 3; -1; -4; 7; true; (I + I); I - I; I * I; (I // I); (I % I); (S | length); (L | count); "
    "S.find(S); S.count(S); (N | int); (S | int); (I | abs)",
    "N": "0.5; -2.25; 1e-5; 3e15; 0.1; I; (N / N); (N * N); (N // N); (N % N); (N + N); (N ** I); (S | float)",
    "S": r"''; 'a'; ' '; 'a b\n\nc '; '\u3000É-ñ\x85'; 'a,a,,b'; '12'; ' -1.5'; 'ΑΣ \'x'; word; (S + S); (A ~ A); "
    "(S * I); S[I:]; S[:I]; S[I:I:I]; S[::I]; S.strip(); S.lstrip(S); S.rstrip(S); (S | trim); S.replace(S, S); "
    "S.replace(S, S, I); S.upper(); S.lower(); S.title(); (S | title); (S | capitalize); (S | indent(I, A, A)); "
    "(A | string); (A | tojson); (A | tojson(indent=I)); (A | tojson(A)); (L | join(S)); S.removesuffix(S)",
    "L": "[]; numbers; ['b', 'a', 'É']; [A]; [A, A]; [I, I, N]; [S, S]; (L + L); L[I:]; L[I:I:I]; S.split(); "
    "S.split(S); S.split(S, I); S.split(none, I); S.splitlines(); (A | list); (range(I, I, I) | list); "
    "(L | sort(I > 0)); (L | unique | list); (A | reverse | list); (A | select | list); "
    "(L | reject('eq', A) | list); (L | map('string') | list); ({S: A, S: A} | dictsort)",
    "A": "none; missing; schema; false; I; N; S; L; (A, A); {S: A}; A[I]; A[S]; A.type; (A == A); (A < A); (S <= S); "
    "(A in A); (S not in S); (A and A); A or A; (not A); (A if A else A); (A if A); (A + A); (A | first); "
    "(A | last); (A | default(A, A)); (L | max); (L | min); (L | sum); (A is iterable); (A is sequence); "
    "(I is odd); S.startswith(S); S.endswith((S, S)); schema.get(S, A)",
}


def random_expression(rng, kind, depth):
    rules = [rule for rule in RULES[kind].split("; ") if depth > 0 or not RULES.keys() & set(rule)]
    return "".join(random_expression(rng, c, depth - 1) if c in RULES else c for c in rng.choice(rules))


def check_random_templates(ours, templates):
    jobs = [(template, CASES["variables"]) for template in templates]
    rendered = 0
    for job, result in zip(jobs, ours(jobs), strict=True):
        expected = reference(*job)
        if "output" in result:
            assert result["output"] == expected, job[0]
            rendered += 1
        else:
            assert expected is None or "not supported" in result["error"], (job[0], result)
    assert rendered > len(jobs) / 2


def test_random_expressions(ours):
    rng = random.Random(1)
    expressions = [random_expression(rng, rng.choice("INSLA"), rng.randint(1, 3)) for _ in range(3000)]
    check_random_templates(ours, ["{{ " + expression + " }}" for expression in expressions])


def test_random_scopes(ours):
    rng = random.Random(3)
    blocks = [
        "{% for i in [1, 2] %}BODY{% endfor %}",
        "{% for NAME in numbers if NAME != 1 %}BODY{% else %}BODY{% endfor %}",
        "{% for i in [] %}{% else %}BODY{% endfor %}",
        "{% if NAME %}BODY{% else %}BODY{% endif %}",
        "{% macro m(NAME=0) %}BODY{% endmacro %}{% set NAME = 4 %}{{ m() }}",
        "{% set NAME %}BODY{% endset %}",
        "{% generation %}BODY{% endgeneration %}",
    ]
    simple = ["[{{ NAME }}]", "[{{ NAME }}]", "{% set NAME = 5 %}", "{% set NAME = NAME ~ '+' %}"]

    def body(depth):
        text = "".join(rng.choices(simple + blocks if depth else simple, k=rng.randint(1, 3)))
        text = re.sub("NAME", lambda _: rng.choice(["word", "bos_token", "x"]), text)
        return re.sub("BODY", lambda _: body(depth - 1), text)

    check_random_templates(ours, [body(2) for _ in range(500)])


def test_random_white_space(ours):
    rng = random.Random(2)

    def space():
        return "".join(rng.choices([" ", "\t", "\n", "\r\n", "\r", "\xa0", "x"], k=rng.randint(0, 3)))

    def tag(opener, inside, closer):
        return space() + opener + rng.choice(["", "-", "+"]) + inside + rng.choice(["", "", "-", "+"]) + closer

    def piece():
        block = tag("{%", " if true ", "%}") + tag("{%", " endif ", "%}")
        raw = tag("{%", " raw ", "%}") + tag("{%", " endraw ", "%}")
        return rng.choice([block, block, raw, tag("{#", " c ", "#}"), tag("{{", " 1 ", "}}")])

    check_random_templates(ours, [piece() + piece() + space() for _ in range(1000)])
