"""Seeded request logs with planted faults. Without its faults, a log is what a careful client would have sent."""

import datetime
import json
import random
import uuid

FAULTS = ["timestamp", "id", "tool_order", "key_order", "chunk_order", "whitespace", "punctuation", "dynamic_text"]
_ENGLISH = (
    "account answer balance before billing cancel card change check confirm customer delivery detail every explain "
    "invoice item limit manager never notice offer order parcel payment plan policy price reason receipt refund "
    "reply request return review shipping should status store support team the their ticket update warranty when with"
)
_WORDS = _ENGLISH.split()
_HAN = (
    "客户订单退款发票物流账号密码服务政策商品价格支付确认取消查询回答"
    "问题说明需要提供信息处理申请审核通知保修配送地址联系经理记录"
)
_LABELS = {
    "en": {"time": "Current time: ", "id": "Request id: ", "user": "Customer: ", "ask": "Question: "},
    "zh": {"time": "当前时间：", "id": "请求编号：", "user": "客户：", "ask": "问题："},
}


class Writer:
    def __init__(self, language, seed):
        self.language, self.random = language, random.Random(seed)

    def clause(self):
        if self.language == "zh":
            return "".join(self.random.choices(_HAN, k=self.random.randint(6, 14)))
        return " ".join(self.random.choices(_WORDS, k=self.random.randint(4, 8)))

    def sentence(self):
        first, second = self.clause(), self.clause()
        return f"{first}，{second}。" if self.language == "zh" else f"{first.capitalize()}, {second}."

    def lines(self, count):
        return "\n".join(self.sentence() for _ in range(count))

    def paragraph(self, count):
        return self.lines(count).replace("\n", "" if self.language == "zh" else " ")


def body(api, system, turns, tools=(), **more):
    """`turns` are the user's and the assistant's in turn. A tool is a name, a description and a schema."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    if api == "anthropic":
        shaped = [{"name": name, "description": text, "input_schema": schema} for name, text, schema in tools]
        request = {"system": system, "messages": messages}
    else:
        functions = [{"name": name, "description": text, "parameters": schema} for name, text, schema in tools]
        shaped = [{"type": "function", "function": function} for function in functions]
        request = {"messages": [{"role": "system", "content": system}, *messages]}
    return {"model": "tiny", "max_tokens": 1, **request, **({"tools": shaped} if tools else {}), **more}


def support_log(faults=(), language="en", api="openai", requests=24, rules=12, tools=3, chunks=4, seed=0):
    """Tools, a system prompt of rules and settings, retrieved chunks, and a question."""
    write, labels = Writer(language, seed), _LABELS[language]
    parts = [write.lines(max(1, rules // 4)) for _ in range(4)]
    settings = {name: write.clause() for name in ("tone", "scope", "region", "format")}
    fields = {name: {"type": "string"} for name in ("order", "reason", "note", "limit")}
    offered = [(f"tool_{name}", write.sentence()) for name in _WORDS[:tools]]
    documents = [write.paragraph(3) for _ in range(chunks)]
    for number in range(requests):
        chance = random.Random(f"{seed}/{number}")

        def order(items, fault, chance=chance):
            return chance.sample(list(items), len(items)) if fault in faults else list(items)

        now = datetime.datetime(2025, 3, 9, 8) + datetime.timedelta(seconds=97 * number)
        dynamic = {
            "timestamp": labels["time"] + now.strftime("%Y年%m月%d日 %H:%M:%S" if language == "zh" else "%FT%TZ"),
            "id": labels["id"] + str(uuid.UUID(int=chance.getrandbits(128))),
            "dynamic_text": labels["user"] + write.clause(),
        }
        early = {fault: f"{text}\n" if fault in faults else "" for fault, text in dynamic.items()}
        spaced, dotted = parts[1], parts[2]
        if "whitespace" in faults:
            spaced = "".join(line + chance.choice(["\n", " \n", "\r\n", "\n\n"]) for line in spaced.split("\n"))[:-1]
        if "punctuation" in faults:
            comma, other = ("，", ",") if language == "zh" else (",", "，")
            dotted = "".join(chance.choice([comma, other]) if char == comma else char for char in dotted)
        config = json.dumps(dict(order(settings.items(), "key_order")), ensure_ascii=False)
        system = (
            f"{early['timestamp']}{early['id']}{parts[0]}\n{early['dynamic_text']}{spaced}\n{dotted}\n{config}\n"
            + parts[3]
        )
        found = [f"[{index}] {text}" for index, text in enumerate(order(documents, "chunk_order"), 1)]
        late = [text for fault, text in dynamic.items() if fault not in faults]
        question = "\n\n".join([*found, labels["ask"] + write.sentence(), *late])
        schema = {"type": "object", "properties": fields}
        yield body(api, system, [question], [(*tool, schema) for tool in order(offered, "tool_order")])


def chat_log(language="en", api="openai", chats=6, turns=4, header=lambda chat, request: "", seed=0):
    """Conversations that take turns. `header` gives the start of each request's system prompt."""
    write = Writer(language, seed)
    system, histories = write.lines(8), [[] for _ in range(chats)]
    for request in range(chats * turns):
        history = histories[request % chats]
        history.append(write.paragraph(2))
        yield body(api, header(request % chats, request) + system, history)
        history.append(write.paragraph(3))


def jsonl(bodies):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in bodies)
