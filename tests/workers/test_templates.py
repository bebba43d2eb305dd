import json
import re
import subprocess
import sys

import pytest
import transformers

from kvtier.core.errors import SetupError
from kvtier_workers.templates import Templates, given_templates, model_templates
from tests import tiny
from tests.model_files import RESPONSE_TEMPLATE, update_json

CHAT = "{% for m in messages %}\n{% generation %}«{{ m | tojson }}»{% endgeneration %}{% break %}{% endfor %}"


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_found_wherever_transformers_saves_them(tmp_path, as_files):
    named = {"rag": "documents", "default": "plain\n", "tool_use": "tools"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.byte_tokenizer(), chat_template=named, response_template=RESPONSE_TEMPLATE
    )
    tokenizer.save_pretrained(tmp_path, save_jinja_files=as_files)
    found = model_templates(tmp_path)
    assert (found.chat, found.tool_chat, json.loads(found.response)) == ("plain\n", "tools", RESPONSE_TEMPLATE)


def test_each_place_of_a_chat_template_hides_the_older_ones(tmp_path):
    assert model_templates(tmp_path) == Templates()
    update_json(tmp_path / "chat_template.json", chat_template="processor")
    assert model_templates(tmp_path) == Templates("processor")
    listed = [{"name": name, "template": name} for name in ("default", "tool_use")]
    update_json(tmp_path / "tokenizer_config.json", chat_template=listed)
    assert model_templates(tmp_path) == Templates("default", "tool_use")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert model_templates(tmp_path) == Templates("file")


@pytest.mark.parametrize("template", [{"fields": {}}, "text", {"start_anchor_pattern": 1, "fields": {"content": {}}}])
def test_a_models_invalid_response_template_is_logged_and_left_out(tmp_path, caplog, template):
    update_json(tmp_path / "tokenizer_config.json", chat_template="chat", response_template=template)
    assert model_templates(tmp_path) == Templates("chat")
    assert "tokenizer_config.json is left out" in caplog.text


def test_a_given_chat_template_replaces_the_one_for_tools_too():
    own = Templates("chat", "tools", "response")
    assert own.replaced_by(Templates()) == own
    assert own.replaced_by(Templates(chat="new")) == Templates("new", "", "response")
    assert own.replaced_by(Templates(response="new")) == Templates("chat", "tools", "new")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_given_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    (chat := tmp_path / "chat").write_text(f"{CHAT}\n\n  \n", encoding, newline=newline)
    (response := tmp_path / "response").write_text(json.dumps(RESPONSE_TEMPLATE, indent=2), encoding, newline=newline)
    assert given_templates(chat, response) == Templates(CHAT, "", json.dumps(RESPONSE_TEMPLATE))


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        ("chat", None, "No such file"),
        ("chat", b"", "never reads `messages`"),
        ("chat", b"{{ messages }}\n{% if x %}", "line 2: Unexpected end of template"),
        ("chat", b"{{ messages | shout }}", "line 1: No filter named 'shout'"),
        ("chat", b"{{ messages }}{% break %}", "does not compile"),
        ("chat", b'{"chat_template": "{{ messages }}"}', "is JSON"),
        ("chat", b"{{ messages }} caf\xe9", "is not UTF-8"),
        pytest.param("chat", b" " * (2**20 + 1), "the limit is 1,048,576", id="too large"),
        ("response", b'{\n"fields": }', "is not JSON: Expecting value: line 2"),
        ("response", b"null", "must be a dict"),
        ("response", b'{"fields": {"content": {}}}', "must define 'start_anchor'"),
        ("response", b'{"start_anchor": "a", "fields": {"content": {"open_pattern": "("}}}', "invalid open_pattern"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, kind, content, cause):
    file = tmp_path / "template"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(SetupError, match=f"{kind} template {re.escape(str(file))}.*{re.escape(cause)}"):
        given_templates(*((file, None) if kind == "chat" else (None, file)))


def test_reading_templates_and_defaults_imports_no_torch(tmp_path):
    update_json(tmp_path / "tokenizer_config.json", response_template=RESPONSE_TEMPLATE)
    (tmp_path / "chat").write_text(CHAT, "utf-8")
    code = (
        "import sys, pathlib; from kvtier_workers import generation_config, templates; "
        "folder = pathlib.Path(sys.argv[1]); generation_config.sampling_defaults(folder); "
        "templates.model_templates(folder); templates.given_templates(folder / 'chat', None); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], timeout=120).returncode == 0
