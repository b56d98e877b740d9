"""From rows to samples: chat templates, distinct samples, held-out text."""

import pytest

from clusterq_ptq.data.samples import check_token_ids, draw_rows, make_samples
from clusterq_ptq.data.sources import check_dataset
from clusterq_ptq.spec.data.builtin import builtin_rows
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.options import parse_options
from payload.runs import check_equals_stock
from payload.tiny_models import CHAT_TEMPLATE, make_tokenizer
from support.data_files import TEXTS, jsonl, turns


@pytest.fixture
def options(tmp_path):
    def write(name, content, *flags):
        (tmp_path / name).write_text(content)
        return parse_options(["--model=m", f"--dataset={tmp_path / name}", *flags])

    return write


@pytest.fixture
def sampled(options):
    """`sampled(records, *flags)` gives the samples, then the calibration and the held-out ones as text."""

    def sample(records, *flags, template=CHAT_TEMPLATE, tokenizer=None):
        chosen, tokenizer = options("a.jsonl", jsonl(records), *flags), tokenizer or make_tokenizer()
        tokenizer.chat_template = template
        samples = make_samples(draw_rows(chosen), tokenizer, chosen)
        calibration = [tokenizer.decode(tokens) for batch in samples.batches for tokens in batch]
        return samples, calibration, [tokenizer.decode(tokens) for tokens in samples.held_out]

    return sample


@pytest.mark.parametrize(
    ("record", "template", "text"),
    [
        ({"prompt": "Hi", "completion": "Yo"}, CHAT_TEMPLATE, "<s>user: Hi</s><s>assistant: Yo</s>"),
        ({"prompt": "Hi", "completion": "Yo"}, None, "<s>Hi\n\nYo"),
        ({"text": "Hi"}, CHAT_TEMPLATE, "<s>Hi"),
        ({"text": "<s>user: Hi</s>"}, CHAT_TEMPLATE, "<s>user: Hi</s>"),
        ({"text": "<s> <s>Hi"}, CHAT_TEMPLATE, "<s>Hi"),
        ({"prompt": "<s>user: Hi</s>", "completion": "Yo"}, CHAT_TEMPLATE, "<s>user: Hi</s>\n\nYo"),
        ({"messages": turns(user="<s>Hi")}, None, "<s>Hi"),
        ({"messages": turns(user="Hi")}, "{{ bos_token }}" + CHAT_TEMPLATE, "<s>user: Hi</s>"),
    ],
)
def test_the_template_and_the_start_token_are_applied_once(sampled, record, template, text):
    assert sampled([record], "--calib-size=1", template=template)[1] == [text]


WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}CALL {{ c.function.name }} {{ c.function.arguments.city }}{% endfor %}{% endfor %}"
)
ONLY_ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}<s>{{ m.content }}{% endfor %}"
)
SKIPS_OTHER_ROLES = "{% for m in messages if m.role in ['user', 'assistant'] %}<s>{{ m.content }}{% endfor %}"


@pytest.mark.parametrize("template", [WITH_TOOLS, CHAT_TEMPLATE, ONLY_ALTERNATING, SKIPS_OTHER_ROLES, None])
def test_no_template_loses_tools_or_the_system_prompt(sampled, template):
    call = {"id": "c1", "function": {"name": "forecast", "arguments": '{"city": "Oslo"}'}}
    record = {
        "system": "Be brief.",
        "tools": [{"name": "forecast", "description": "Tells the weather"}],
        "messages": [
            *turns(user="Rain?"),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            *turns(tool="12 mm", assistant="Yes."),
        ],
    }
    _, (text,), _ = sampled([record], "--calib-size=1", template=template)
    for part in ("Be brief.", "Tells the weather", "Rain?", "Oslo", "12 mm", "Yes."):
        assert text.count(part) == 1, part
    assert ("CALL forecast Oslo<s>tool: 12 mm" in text) == (template == WITH_TOOLS)


def test_a_template_that_takes_nothing_is_quoted(sampled):
    with pytest.raises(JobRefused, match="refuses the chat that starts 'Hi': Broken"):
        sampled(
            [{"messages": turns(user="Hi")}], "--calib-size=1", template="{{ raise_exception('Broken') }}"
        )


@pytest.mark.parametrize(("rules", "dates"), [(200, 1), (48, 1), (200, 600)])
def test_chats_with_a_long_system_prompt_give_distinct_samples(sampled, rules, dates):
    """A plain cut leaves equal samples of the first kind, and nearly equal ones of the other two."""
    records = [
        {
            "messages": turns(
                system=f"{n % dates} " + "Be kind. " * rules,
                user=f"What is {n} squared?",
                assistant=f"It is {n * n}, as anyone can work out.",
            )
        }
        for n in range(600)
    ]
    samples, calibration, held_out = sampled(records)
    assert len(set(calibration)) == len(calibration) == 512
    assert all(text.startswith("<s>system: ") and len(text.encode()) <= 540 for text in calibration)
    assert sum(text.count("Be kind.") > 20 for text in calibration) == 1
    assert sum("<s>user: What is" in text and text.endswith("out.</s>") for text in calibration) == 511
    assert (len(held_out), samples.held_out_from.endswith("a.jsonl")) == (32, True)
    assert all("squared?" in text and text.count("Be kind.") < 20 for text in held_out)
    assert not set(held_out) & set(calibration)
    assert "system prompt: 511." in samples.warnings[0]


def test_rows_that_differ_only_at_their_start_are_kept_but_not_held_out(sampled):
    samples, calibration, _ = sampled([f"{n} " + "lorem ipsum " * 99 for n in range(30)], "--calib-size=9")
    assert (len(set(calibration)), samples.warnings, samples.held_out_from) == (9, (), "builtin")


def test_repeated_rows_count_once(sampled):
    records = [{"text": "the same"}] * 3000 + [{"text": f"{n} differs"} for n in range(9)] + [{"text": ""}]
    samples, calibration, held_out = sampled(records, "--calib-size=10")
    assert len(set(calibration)) == 10
    assert samples.held_out_from == "builtin"
    assert held_out
    assert "left out: 1 of 3010" in samples.warnings[0]
    with pytest.raises(JobRefused, match=r"3009 rows with text, but only 10 different.*--calib-size 10"):
        sampled(records, "--calib-size=11")


def test_held_out_text_is_no_part_of_a_calibration_row(sampled):
    story = "Once upon a time there was a cluster with many idle GPUs."
    records = [{"text": f"{n}{story}"[:end]} for n in range(8) for end in (30, 40, 58)]
    _, calibration, held_out = sampled(records, "--calib-size=8", "--seq-len=64")
    assert held_out
    assert not any(seen.startswith(text) for seen in calibration for text in held_out)


def word_tokenizer(*words):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<unk>", *words])}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>")


@pytest.mark.parametrize(
    ("texts", "words", "message"),
    [
        (["a b", "b a", "a a"], "", "no known tokens.*tokenizer files"),
        (["a", "b", "c", "a b"], "abc", "gives 1 distinct samples.*one token long.*--calib-size 1"),
        (["a b", "a  b", "a   b", "b a"], "ab", "gives 2 distinct samples.*repeat them"),
    ],
)
def test_samples_that_say_nothing_are_refused(sampled, texts, words, message):
    with pytest.raises(JobRefused, match=message):
        sampled(texts, "--calib-size=3", tokenizer=word_tokenizer(*words))


def test_a_tokenizer_of_a_larger_model_is_refused(sampled, tmp_path):
    samples, _, _ = sampled(TEXTS, "--calib-size=3")
    (tmp_path / "config.json").write_text('{"text_config": {"vocab_size": 259}}')
    check_token_ids(samples, tmp_path)
    (tmp_path / "config.json").write_text('{"vocab_size": 100}')
    with pytest.raises(JobRefused, match="vocab_size is 100"):
        check_token_ids(samples, tmp_path)


UNEVEN = "".join(f"{number} " + "word " * (number % 7) + "\n" for number in range(200))


def test_samples_are_seeded_counted_cut_unpadded_and_apart_from_the_held_out(options):
    tokenizer = make_tokenizer()

    def samples(*flags):
        chosen = options("a.txt", UNEVEN, "--calib-size=21", "--seq-len=20", *flags)
        return make_samples(draw_rows(chosen), tokenizer, chosen)

    drawn = samples()
    assert drawn == samples() != samples("--seed=1")
    flat = [tuple(tokens) for batch in drawn.batches for tokens in batch]
    assert len(set(flat)) == len(flat) == 21
    assert min(map(len, flat)) < max(map(len, flat)) == 20
    assert all(len(batch) <= 4 and len(set(map(len, batch))) == 1 for batch in drawn.batches)
    assert not any(tokenizer.pad_token_id in tokens for tokens in flat)
    assert drawn.held_out
    assert not set(flat) & set(map(tuple, drawn.held_out))
    assert samples("--calib-size=200").held_out_from == "builtin"


def test_samples_of_many_lengths_through_a_whole_run(job, tmp_path):
    (tmp_path / "uneven.txt").write_text(UNEVEN)
    check_equals_stock(job(f"--dataset={tmp_path / 'uneven.txt'}", kind="nemotron_h").here())


def test_the_builtin_text_is_enough_for_the_defaults_and_always_spares_some():
    too_many = parse_options(["--model=m", "--dataset=builtin", f"--calib-size={len(set(builtin_rows()))}"])
    with pytest.raises(JobRefused, match="Pass --calib-size") as refusal:
        check_dataset(too_many)
    most = int(refusal.value.fix.split()[2].rstrip(","))
    assert most >= 512
    advised = parse_options(["--model=m", "--dataset=builtin", f"--calib-size={most}"])
    assert len(make_samples(draw_rows(advised), make_tokenizer(), advised).held_out) >= 4
