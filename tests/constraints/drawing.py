"""Draws texts from GBNF as it is sent to the engine, and asks whether it allows a text."""

import json
import random

from llm_server.constraints import to_gbnf
from llm_server.constraints.forms import Chars, Either, Exactly, Repeat, Rule, Series
from llm_server.constraints.gbnf_reader import read_gbnf
from llm_server.constraints.limits import Budget
from llm_server.constraints.walker import Walker
from llm_server.generation import Constraint


def of_schema(schema, whitespace=None):
    return Constraint("json", json.dumps(schema, ensure_ascii=False), whitespace)


def allows(constraint):
    budget = Budget(10**9)
    return Walker(Rule("root"), budget, read_gbnf(to_gbnf(constraint), budget)).matches


def drawn(constraint, count=30):
    rules, chance = read_gbnf(to_gbnf(constraint), Budget(10**9)), random.Random(0)
    texts = [text for _ in range(count) if (text := _draw(rules, chance)) is not None]
    assert texts
    return texts


def _draw(rules, chance):
    text, todo = [], [Rule("root")]
    for _ in range(5000):
        if not todo:
            return "".join(text)
        match form := todo.pop():
            case Rule():
                todo.append(rules[form.name])
            case Exactly():
                text.append(form.text)
            case Chars():
                low, high = chance.choice(form.ranges)
                text.append(chr(chance.choice([low, high, chance.randint(low, high)])))
            case Series():
                todo += form.items[::-1]
            case Either():
                todo.append(chance.choice(form.items))
            case Repeat():
                high = form.low + 3 if form.high is None or form.high > form.low + 30 else form.high
                todo += [form.item] * chance.choice([form.low, high, chance.randint(form.low, high)])
    return None
