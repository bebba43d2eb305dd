import pytest

from kvtier.core.errors import SetupError
from kvtier_workers.generation_config import end_token_ids, sampling_defaults
from tests.model_files import update_json

PENALTIES = {"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": -0.5}
ALL = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05} | PENALTIES


@pytest.mark.parametrize(
    ("config", "defaults"),
    [
        ({"do_sample": True, "max_new_tokens": 9, "eos_token_id": 2}, {}),
        (ALL, ALL),
        ({"top_k": -1, "top_p": None, "temperature": 0, "do_sample": None}, {"top_k": 0, "temperature": 0}),
        ({"top_k": 0, "top_p": 0}, {"top_k": 0, "top_p": 0}),
        ({"top_k": 50.0}, {"top_k": 50}),
        ({"do_sample": False}, {"temperature": 0}),
        (ALL | {"do_sample": False}, ALL | {"temperature": 0}),
    ],
)
def test_the_defaults_are_what_the_file_itself_sets(tmp_path, config, defaults):
    assert sampling_defaults(tmp_path) == {}
    update_json(tmp_path / "generation_config.json", **config)
    assert sampling_defaults(tmp_path) == defaults


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("inf")),
        ("top_p", 95),
        ("top_k", 0.9),
        ("top_k", -2),
        ("min_p", "low"),
        ("repetition_penalty", 0),
        ("repetition_penalty", 1000),
        ("presence_penalty", 3),
        ("do_sample", "maybe"),
    ],
)
def test_a_value_out_of_range_is_named_with_its_file(tmp_path, name, value):
    update_json(tmp_path / "generation_config.json", **{name: value})
    with pytest.raises(SetupError, match=f"{name} in .*generation_config.json: {value!r} should be"):
        sampling_defaults(tmp_path)


@pytest.mark.parametrize(("text", "cause"), [('{"top_k": 1,}', "is not JSON: .*line 1"), ("[]", "must hold a JSON")])
def test_a_broken_file_is_named(tmp_path, text, cause):
    (tmp_path / "generation_config.json").write_text(text)
    with pytest.raises(SetupError, match=f"generation_config.json {cause}"):
        sampling_defaults(tmp_path)


def test_end_tokens_are_all_that_any_file_names_and_the_model_can_give(tmp_path):
    assert end_token_ids(tmp_path, None, 100) == set()
    update_json(tmp_path / "config.json", eos_token_id=0, text_config={"eos_token_id": [1, -1]})
    update_json(tmp_path / "generation_config.json", eos_token_id=[2, 3, 100])
    assert end_token_ids(tmp_path, 4, 100) == {0, 1, 2, 3, 4}
    update_json(tmp_path / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(SetupError, match=r"eos_token_id in .*generation_config.json is '</s>'"):
        end_token_ids(tmp_path, 4, 100)
