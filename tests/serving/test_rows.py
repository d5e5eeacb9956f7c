import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_diffusion.errors import InputError
from accel_diffusion.serving.columns import interpret
from accel_diffusion.serving.identity import stated
from accel_diffusion.serving.rows import read_rows
from accel_diffusion.serving.settings import Settings

EXPECTED = [
    {"prompt": "a café, at dusk", "steps": 20, "guidance": 7.5, "seed": 1234567, "size": "512x768"},
    {"prompt": "灯台", "steps": 30},
]
SAME = {
    "plain.csv": 'prompt,steps,guidance,seed,size\n"a café, at dusk",20,7.5,1234567,512x768\n灯台,,,,\n',
    "excel.csv": "\ufeffsep=;\r\nPrompt;STEPS;CFG Scale;Seed;Width;Height;\r\n;;;;;;\r\n"
    "a café, at dusk;20;7,5;1.234.567;512;768;\r\n\r\n灯台;;;;;;\r\n",
    "titled.csv": "Prompts\n\n,prompt, steps, cfg, seed, size\n"
    ', "a cafe\u0301, at dusk", 20.0, 7.5, "1,234,567", 512X768\n'
    ",prompt, steps, cfg, seed, size\n,灯台,N/A,-",
    "tabs.txt": "prompt\tsteps\tguidance\tseed\tsize\ra café, at dusk\t20\t7.5\t1 234 567\t512x768\r灯台\r",
    "list.txt": "\ufeff a café, at dusk --steps 20 --cfg=7.5 --seed 1234567 --size 512x768\r\n\r\n灯台",
    "chat.csv": "```csv\nprompt,steps,cfg,seed,size\n"
    '"a\xa0café, at dusk",２０,７．５,1234567,５１２ｘ７６８\n灯台\n```',
    "chat.txt": "```\na café, at dusk --steps 20 --cfg 7.5 --seed 1234567 --size 512x768\n灯台\n```\n",
    "rows.jsonl": '\ufeff{"Prompt": "a café, at dusk", "num_inference_steps": 20.0, "guidanceScale": "7.5", '
    '"seed": 1234567, "width": 512, "height": 768}\r\n\r\n'
    '{"prompt": "\\u706f\\u53f0", "seed": NaN, "size": null}',
}


def read(folder, name, content, **options):
    """Each row's settings, or its line and fault."""
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    results = []
    for row in read_rows(folder / name, **options):
        try:
            results.append(
                f"{row.line}: {row.error}" if row.error else stated(interpret(row.cells, Settings()).settings)
            )
        except InputError as error:
            results.append(f"{row.line}: {error}")
    return results


def prompts(*texts):
    return [{"prompt": text, "steps": 30} for text in texts]


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, name, SAME[name]) == EXPECTED


def test_prompts_are_left_as_written(tmp_path):
    texts = "a cat, fluffy; big", "{red|blue} car --ar 16:9", "# 1, null", '6" nails'
    assert read(tmp_path, "a.txt", "\n".join(texts)) == prompts(*texts)
    assert read(tmp_path, "a.csv", "\n".join(("Prompt", *texts))) == prompts(*texts)
    assert read(tmp_path, "a.csv", 'prompt,seed\r\n"two\r\n""lines""",\r\nNone,') == prompts(
        'two\n"lines"', "None"
    )


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ('"a cat,1,', "quote is not closed"),
        ("a cat, fluffy, big, grey", "more cells than the header"),
        (",1,", "no prompt"),
        ("a cat\0,1,", "NUL character"),
        ("a cat,1.23457E+11,", "spreadsheet has rounded it"),
        ("a cat,1.000,", "plain digits"),
        ("a cat,1.5,", "whole number"),
        ("a cat,,../up", "cannot be a file name"),
        ("a cat,,NUL.png", "cannot be a file name"),
        ("a cat,,cat.jpg", "writes PNG"),
        pytest.param("x" * 250_000, "too long", id="long"),
    ],
)
def test_a_bad_csv_row_costs_only_its_line(tmp_path, row, fault):
    first, bad, *rest = read(tmp_path, "a.csv", f'prompt,seed,file\none,,\n{row}\ntwo,,\n"three, four",,\n')
    assert bad.startswith("3: ") and fault in bad
    assert [first, *rest] == prompts("one", "two", "three, four")


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ('{"prompt": "a', "not JSON"),
        ("[1]", "must be an object"),
        ('{"prompt": "a", "prompt": "b"}', "twice"),
        ('{"prompt": "a", "cfg": 1, "guidance": 2}', "same setting"),
        ('{"prompt": "a", "stpes": 1}', "Did you mean 'steps'"),
        ('{"prompt": "a", "width": 512}', "both width and height"),
        ('{"prompt": "\\ud800"}', "prompt"),
        pytest.param("[" * 50_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_json_row_costs_only_its_line(tmp_path, row, fault):
    first, bad, last = read(tmp_path, "a.jsonl", f'"one"\n{row}\n{{"prompt": "two"}}')
    assert bad.startswith("2: ") and fault in bad
    assert [first, last] == prompts("one", "two")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a cat,20\na dog,30", "no column headed 'prompt'"),
        ("a.csv", "prompt,Sampeler\na cat,euler", "Did you mean 'sampler'"),
        ("a.json", '[{"prompt": "a cat"}]', "one JSON object on each line"),
        ("a.txt", "café".encode("cp1252"), "--encoding"),
        ("a.txt", "cat".encode("utf-16-le"), "--encoding"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_another_encoding_can_be_named(tmp_path):
    assert read(tmp_path, "a.csv", SAME["plain.csv"].encode("utf-16"), encoding="utf-16") == EXPECTED


PIECES = st.sampled_from(
    [*',;\t"\n\r{}[]:\\ -.', "prompt", '"prompt"', "seed", "file", "--steps ", "1", "\ufeff"]
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    name=st.sampled_from(["a.txt", "a.csv", "a.jsonl"]),
    start=st.sampled_from(["", "prompt,seed,file,count,loras\n", '{"prompt":']),
    pieces=st.lists(PIECES | st.text(max_size=3), max_size=30),
)
def test_any_text_gives_rows_or_a_message(tmp_path_factory, name, start, pieces):
    with contextlib.suppress(InputError):
        for result in read(tmp_path_factory.getbasetemp(), name, start + "".join(pieces)):
            assert isinstance(result, str) or result["prompt"]
