import datetime
import io
import json
import random
import uuid

import pytest

from kvtier_tools.lint.analysis import analyse
from kvtier_tools.lint.fixes import MARKS, MoveValue, fixed
from kvtier_tools.lint.log import sample
from kvtier_tools.lint.model import Model
from kvtier_tools.lint.sections import Section
from tests.tools.lint.logs import FAULTS, Writer, body, chat_log, jsonl, support_log

LANGUAGES = pytest.mark.parametrize("language", ["en", "zh"])
APIS = pytest.mark.parametrize("api", ["openai", "anthropic"])
START = datetime.datetime(2025, 9, 28, 9, 5, 7, 123456, datetime.UTC)


def lint(bodies):
    return analyse(io.BytesIO(jsonl(bodies).encode()), Model(), 32)


def kinds(bodies):
    return sorted(finding.kind for finding in lint(bodies).findings)


def asked(write, systems):
    return [body("openai", system, [write.sentence()]) for system in systems]


@LANGUAGES
@APIS
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_the_only_finding_and_its_fix_gives_the_clean_logs_rate(fault, api, language):
    report, clean = (lint(support_log(faults, language, api, rules=24)) for faults in ([fault], []))
    (finding,) = report.findings
    assert finding.kind == fault
    assert finding.place.part == {"tool_order": "tools", "chunk_order": "user"}.get(fault, "system")
    assert finding.examples[0].text != finding.examples[1].text
    assert report.hit_rate < clean.hit_rate - 0.05
    assert finding.hit_rate_fixed == pytest.approx(report.hit_rate_fixed)
    assert report.hit_rate_fixed == pytest.approx(clean.hit_rate, abs=0.04)
    assert finding.tokens_lost == round((report.hit_rate_fixed - report.hit_rate) * report.prompt_tokens)


@LANGUAGES
@pytest.mark.parametrize("seed", range(4))
def test_faults_that_hide_each_other_are_all_found_and_ranked(language, seed):
    report = lint(support_log(FAULTS, language, seed=seed))
    assert sorted(finding.kind for finding in report.findings) == sorted(FAULTS)
    lost, rates = zip(*((finding.tokens_lost, finding.hit_rate_fixed) for finding in report.findings), strict=True)
    assert list(lost) == sorted(lost, reverse=True) and list(rates) == sorted(rates)
    assert rates[-1] == pytest.approx(lint(support_log([], language, seed=seed)).hit_rate, abs=0.05)


@LANGUAGES
def test_examples_quote_the_log_at_the_lines_that_they_name(language):
    bodies = list(support_log(FAULTS, language))
    for finding in lint(bodies).findings:
        assert finding.examples[0].text != finding.examples[1].text
        for example in finding.examples if finding.kind != "tool_order" else ():
            text = bodies[example.log_line - 1]["messages"][finding.place.part == "user"]["content"]
            assert example.text.strip("…").split("\n")[0] in text.split("\n")[example.line - 1]


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%F %T.%f", "%FT%T%z", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y", "%H:%M:%S", "%c"),
        *("%A, %B %d, %Y at %I:%M %p UTC", "%a, %d %b %Y %T GMT", "%d %B %Y", "%s", "%s123", "%s.%f", "%Y%m%d%H%M%S"),
        *("%Y年%m月%d日", "%Y年%-m月%-d日 %H时%M分%S秒", "%-m月%-d日 星期三 下午%-I点%M分", "%Y 年 %m 月 %d 日 %H：%M"),
    ],
)
@pytest.mark.parametrize("frame", ["{}\n", "It is {} now. ", "现在是{}，", "[{}] "])
def test_a_timestamp_is_found_in_any_format(form, frame):
    write = Writer("en", 0)
    rules = write.paragraph(12)
    times = (START + number * datetime.timedelta(days=1, hours=5, seconds=61) for number in range(8))
    report = lint(asked(write, [frame.format(time.strftime(form)) + rules for time in times]))
    assert [(finding.kind, finding.requests) for finding in report.findings] == [("timestamp", 7)]


def test_a_date_in_chinese_numerals_is_a_timestamp():
    write = Writer("zh", 0)
    rules = write.paragraph(12)
    assert kinds(asked(write, [f"今天是二〇二五年三月{day}日。{rules}" for day in ("八", "九", "十", "十一")])) == [
        "timestamp"
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda chance, _: f"trace={uuid.UUID(int=chance.getrandbits(128))} ",
        lambda chance, _: f"{chance.getrandbits(64):016x}\n",
        lambda chance, _: f"<!-- nonce {chance.getrandbits(24):06x} -->",
        lambda chance, _: f"Session: sess_{''.join(chance.choices('abcdefXYZ', k=12))}\n",
        lambda chance, _: f"会话{chance.getrandbits(40)}：",
        lambda _, number: f"Request #{number + 5}. ",
        lambda _, number: f"这是第{number}次请求。",
    ],
)
def test_an_id_is_found_in_any_form(make):
    write = Writer("en", 0)
    rules = write.paragraph(12)
    report = lint(asked(write, [make(write.random, number) + rules for number in range(12)]))
    assert [(finding.kind, finding.requests) for finding in report.findings] == [("id", 11)]


@LANGUAGES
def test_a_name_a_time_and_an_id_on_one_line_are_three_findings(language):
    write = Writer(language, 0)
    rules = write.paragraph(12)
    headers = (f"User: {write.clause()} | time: 12:{n:02}:00 | trace: {n * 7919**5:x}f0 | " for n in range(1, 13))
    assert kinds(asked(write, [header + rules for header in headers])) == ["dynamic_text", "id", "timestamp"]


@LANGUAGES
@pytest.mark.parametrize("layout", ["{q}\n\n{rules}", "Question: {q} Rules: {rules}", "{q}{bare}"])
def test_a_question_before_the_instructions_is_dynamic_text(language, layout):
    write = Writer(language, 0)
    texts = {"rules": write.lines(12), "bare": " ".join(write.clause() for _ in range(30))}
    report = lint(body("openai", "Be brief.", [layout.format(q=write.sentence(), **texts)]) for _ in range(12))
    assert [(finding.kind, finding.place.part) for finding in report.findings] == [("dynamic_text", "user")]
    assert report.hit_rate < 0.1 and report.hit_rate_fixed > 0.65


def test_a_question_before_one_of_a_few_documents_is_dynamic_text():
    write = Writer("en", 0)
    system, documents = write.lines(3), [write.lines(20) for _ in range(3)]
    questions = (f"{write.sentence()}\n\nDocument:\n{documents[number % 3]}" for number in range(30))
    report = lint(body("openai", system, [question]) for question in questions)
    assert [finding.kind for finding in report.findings] == ["dynamic_text"] and report.hit_rate_fixed > 0.75


def test_a_profile_of_short_fields_is_fixed_whole():
    write = Writer("en", 0)
    rules, number = write.lines(20), write.random.randrange
    names = write.random.choices(["Alice", "Bob", "Carol", "Dave", "Erin"], k=60)
    report = lint(asked(write, [f"Name: {n}, age {number(80)}, balance ${number(999)}\n{rules}" for n in names]))
    assert report.hit_rate < 0.05 and report.hit_rate_fixed > 0.8


def test_a_dynamic_message_before_a_static_one_is_found():
    write = Writer("en", 0)
    bodies = asked(write, [write.lines(12)] * 12)
    for each in bodies:
        each["messages"].insert(0, {"role": "system", "content": write.sentence()})
    (finding,) = lint(bodies).findings
    assert (finding.kind, finding.place.part, finding.place.number) == ("dynamic_text", "system", 1)


@LANGUAGES
@APIS
def test_a_timestamp_and_a_session_id_are_found_in_chats(language, api):
    def header(chat, request):
        return f"Session {chat * 7919**4 + 10**15:x}\nTime: 10:{request:02}\n"

    report = lint(chat_log(language, api, header=header))
    assert [finding.kind for finding in report.findings] == ["timestamp", "id"]
    assert report.hit_rate_fixed == pytest.approx(lint(chat_log(language, api)).hit_rate, abs=0.07)


def test_text_that_changes_at_the_end_of_the_system_prompt_costs_a_chat_its_history():
    write, bodies = Writer("en", 1), list(chat_log(turns=6))
    for each in bodies:
        each["messages"][0]["content"] += f"\nMemory: {write.sentence()}"
    assert kinds(bodies) == ["dynamic_text"]


def test_turns_that_are_stamped_anew_in_each_request_are_found():
    bodies = list(chat_log(turns=6))
    for number, each in enumerate(bodies):
        for message in each["messages"][1::2]:
            message["content"] = f"[sent 10:{number:02}] {message['content']}"
    assert kinds(bodies) == ["timestamp"]


@APIS
def test_faults_within_tools_are_placed_in_them(api):
    write = Writer("en", 0)
    system, about, names = write.lines(12), write.paragraph(4), ["city", "units", "days", "language"]

    def tools(number):
        shuffled = write.random.sample(names, 4)
        schema = {"properties": {name: {"type": "string"} for name in shuffled}, "required": shuffled}
        return [("weather", about, schema), ("clock", f"As of 2025-03-{number + 1:02}. {about}", {"type": "object"})]

    findings = lint(body(api, system, [write.sentence()], tools(number)) for number in range(12)).findings
    assert {(each.kind, each.place.part, each.place.tool) for each in findings} == {
        ("key_order", "tool_schema", "weather"),
        ("timestamp", "tool", "clock"),
    }


@LANGUAGES
@pytest.mark.parametrize(
    "layout",
    [
        lambda docs: "\n".join(text for _, text in docs),
        lambda docs: " ".join(text.replace("\n", " ") for _, text in docs),
        lambda docs: "Context:\n" + "\n---\n".join(f"Document {n}:\n{text}" for n, (_, text) in enumerate(docs, 1)),
        lambda docs: "\n\n".join(f"[doc-{id_}] {text}" for id_, text in docs),
        lambda docs: "\n".join(f'<doc id="{id_}">\n{text}\n</doc>' for id_, text in docs),
        lambda docs: "".join(f"【资料{id_}】{text}\n" for id_, text in docs),
        lambda docs: json.dumps([{"id": id_, "text": text} for id_, text in docs], ensure_ascii=False),
    ],
)
def test_shuffled_chunks_are_found_in_any_layout(language, layout):
    write = Writer(language, 0)
    system, documents = write.lines(2), [(id_, write.lines(3 + id_ % 2)) for id_ in range(12)]
    retrieved = (write.random.sample(documents[number % 2 :: 2], 6) for number in range(24))
    report = lint(body("openai", system, [f"{layout(docs)}\n\n{write.sentence()}"]) for docs in retrieved)
    assert [finding.kind for finding in report.findings] == ["chunk_order"]
    assert report.hit_rate < 0.4 and report.hit_rate_fixed > 0.8


@pytest.mark.parametrize("role", ["system", "user"])
def test_shuffled_chunks_are_found_when_each_is_a_message(role):
    write = Writer("en", 0)
    bodies, chunks = asked(write, [write.lines(2)] * 12), [write.lines(4) for _ in range(5)]
    for each in bodies:
        each["messages"][1:1] = [{"role": role, "content": chunk} for chunk in write.random.sample(chunks, 5)]
    report = lint(bodies)
    assert [finding.kind for finding in report.findings] == ["chunk_order"] and report.hit_rate_fixed > 0.8


def test_retrieved_text_that_quotes_the_instructions_is_not_taken_for_shuffled():
    write = Writer("en", 0)
    rules = write.lines(20)
    questions = (f"{write.lines(2)}\n{write.random.choice(rules.splitlines())}\n{write.lines(2)}" for _ in range(20))
    assert kinds(body("openai", "Be brief.", [f"{each}\nRules:\n{rules}"]) for each in questions) == ["dynamic_text"]


@pytest.mark.parametrize(
    ("kind", "respell"),
    [
        ("whitespace", lambda text: text.replace("\n", "\r\n")),
        ("whitespace", lambda text: text.replace("\n", " ")),
        ("whitespace", lambda text: text.replace(", ", ",")),
        ("whitespace", lambda text: text.replace(" ", "\u00a0", 1)),
        ("whitespace", lambda text: "\n    " + text.replace("\n", "\n    ")),
        ("whitespace", lambda text: "\ufeff" + text),
        ("punctuation", lambda text: text.replace(", ", "，")),
        ("punctuation", lambda text: text.replace('"', "“", 1)),
        ("punctuation", lambda text: text.replace("1", "１")),
    ],
)
def test_a_second_spelling_costs_one_miss(kind, respell):
    write = Writer("en", 0)
    rules = f'Rule 1 is "help". {write.lines(20)}'
    (finding,) = lint(asked(write, [rules, respell(rules)] * 10)).findings
    assert (finding.kind, finding.requests) == (kind, 1)


def test_each_application_gets_its_own_finding():
    logs = [support_log([fault], seed=seed) for seed, fault in enumerate(["timestamp", "tool_order", "key_order"])]
    bodies = [each for turn in zip(*logs, chat_log(seed=9), strict=True) for each in turn]
    assert kinds(bodies) == ["key_order", "timestamp", "tool_order"]


def test_a_fault_that_starts_late_in_a_long_log_is_found_and_counted_over_all_of_it(monkeypatch):
    small = {"rules": 8, "tools": 0, "chunks": 0}
    bodies = [*support_log([], requests=400, **small), *support_log(["timestamp"], requests=200, **small)]
    whole = lint(bodies)
    monkeypatch.setattr(sample, "SAMPLE_REQUESTS", 160)
    sampled = lint(bodies)
    assert any("sought in 1" in note for note in sampled.notes)
    assert (sampled.hit_rate, sampled.hit_rate_fixed) == (whole.hit_rate, whole.hit_rate_fixed)
    assert [(each.kind, each.tokens_lost) for each in sampled.findings] == [
        ("timestamp", whole.findings[0].tokens_lost)
    ]
    assert sampled.findings[0].requests == whole.findings[0].requests == 199


def clean_logs(language):
    write = Writer(language, 5)
    rules, pool = write.lines(12), [write.paragraph(4) for _ in range(12)]
    canned = write.paragraph(8)

    def ask(system, question):
        return body("openai", system, [question])

    def retrieved():
        return "\n\n".join(f"[doc {n}] {pool[n]}" for n in sorted(write.random.sample(range(12), 4)))

    yield "support", list(support_log([], language))
    yield "chats", list(chat_log(language))
    yield "a constant date", asked(write, [f"Knowledge ends on 2024-06-01. Build 4f2a9c1d.\n{rules}"] * 12)
    yield "a late timestamp", [ask(rules, f"{write.sentence()}\nTime: 10:{n:02}") for n in range(12)]
    yield "one question at many times", [ask(rules, f"{canned}\nTime: 10:{n:02}") for n in range(12)]
    yield "a short suffix", [ask(rules, f"Order {n}: {write.sentence()} Answer briefly.") for n in range(30)]
    yield "applications", [each for seed in range(6) for each in support_log([], language, seed=seed, requests=6)]
    yield "applications with dates", asked(write, [f"Since 2024-01-0{n}. {pool[n]}" for n in range(1, 7)] * 4)
    yield "sorted retrieval", [ask(rules, f"{retrieved()}\n\n{write.sentence()}") for _ in range(60)]
    yield "retrieval alone", [ask("Hi", f"{retrieved()}\n\n{write.sentence()}") for _ in range(60)]
    yield "nothing shared", asked(write, [write.lines(12) for _ in range(12)])
    yield "repeats", [ask(rules, canned)] * 5
    yield "one request", [ask(rules, canned)]
    yield "canned answers", [body("openai", rules, [f"Order {n * 7919**3}?", canned, "Thanks"]) for n in range(12)]
    yield "salts", [ask(f"Time: 10:{n:02}\n{rules}", "Hi") | {"cache_salt": str(n)} for n in range(12)]
    stamped = list(chat_log(language))
    for each in stamped:
        for message in each["messages"][1::2]:
            message["content"] = f"[10:{random.Random(message['content']).randint(10, 59)}] {message['content']}"
    yield "turns that keep their stamps", stamped


@LANGUAGES
def test_clean_logs_have_no_finding(language):
    reports = {name: lint(bodies) for name, bodies in clean_logs(language)}
    assert {name: report.findings for name, report in reports.items() if report.findings} == {}
    assert all(report.hit_rate_fixed == report.hit_rate for report in reports.values())


def test_values_go_back_to_their_places_in_one_pass_when_a_move_is_off():
    class Counted(str):
        copies = 0

        def replace(self, *arguments):
            Counted.copies += 1
            return Counted(str.replace(self, *arguments))

    values = [str(number) for number in range(1000)]
    section = Section("user", 1, 0, Counted(f"at {MARKS[0]}." * 1000), cuts=((MARKS[0], values),))
    (restored,) = fixed([section], {MARKS[0]: MoveValue("id", ("system", 1), "at ", r"\d+", True)}, off=MARKS[0])
    assert restored.text == "".join(f"at {value}." for value in values) and Counted.copies <= 1
