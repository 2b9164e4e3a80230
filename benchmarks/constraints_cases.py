"""The patterns and schemas that benchmarks.constraints asks for."""

import random
from typing import Any

PATTERNS = {
    "a US phone number": r"\(\d{3}\) \d{3}-\d{4}",
    "a postal code": r"\d{5}(-\d{4})?",
    "a British postcode": r"[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}",
    "a date": r"(19|20)\d\d-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])",
    "a time": r"([01]\d|2[0-3]):[0-5]\d",
    "a colour": r"#[0-9a-fA-F]{6}",
    "an IP address": r"((25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(25[0-5]|2[0-4]\d|1?\d?\d)",
    "a MAC address": r"([0-9A-F]{2}:){5}[0-9A-F]{2}",
    "an email address": r"[\w.]{1,12}@[a-z]{2,10}\.(com|org)",
    "a version": r"v?\d{1,2}\.\d{1,2}\.\d{1,2}(-(alpha|beta))?",
    "a price": r"\$\d{1,3}(,\d{3})?\.\d\d",
    "a percentage": r"(100|[1-9]?\d)%",
    "a fraction": r"-?\d{1,3}/[1-9]\d?",
    "a measurement": r"[+-]?\d\.\d{1,4}[eE][+-]?\d",
    "yes or no": r"(?i)yes|no",
    "a language": r"C\+\+|C#|F#|Objective-C",
    "a Chinese name": r"[\u4e00-\u9fa5]{2,3}",
    "a Chinese answer": r"答案：(是|否)。",
    "a Russian word": r"[А-Я][а-я]{2,7}",
    "a Greek word": r"[α-ω]{3,6}",
    "an emoji": r"[😀-😎]{1,2}",
    "a full name": r"[A-Z][a-z]{1,9} [A-Z][a-z]{1,9}",
    "a quotation": r'"[^"\n]{1,20}"',
    "a Windows path": r"[A-Z]:\\(\w{1,8}\\){0,2}\w{1,8}\.txt",
    "a list": r"\[\d{1,2}(, \d{1,2}){0,3}\]",
    "two bullets": r"(- [a-z]{2,10}\n){2}",
    "a tag": r"<(b|i)>[^<>]{1,12}</(b|i)>",
    "a password": r"(?=.*\d)(?=.*[A-Z])[A-Za-z\d]{6,9}",
    "a user name": r"(?!admin)[a-z]{3,8}",
    "a Roman numeral": r"(?=.)M{0,3}(CM|CD|D?C{0,3})(XC|XL|L?X{0,3})(IX|IV|V?I{0,3})",
    "a chess move": r"[KQRBN]?x?[a-h][1-8][+#]?",
    "a slug": r"[a-z]{2,8}(-[a-z]{2,8}){1,2}",
    "a word": r"\b\w{3,9}?\b",
    "a token": r"\S{2,6}\s\D{1,4}",
    "some bits": r"(?:[01]{2}){2,4}",
    "an integer": r"\d+",
}
VALUES: dict[str, Any] = {
    "name": {"type": "string", "minLength": 1, "maxLength": 12},
    "city": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "year": {"type": "integer", "exclusiveMinimum": 1900, "exclusiveMaximum": 1950},
    "depth": {"type": "integer", "maximum": -10},
    "score": {"type": "number", "minimum": 0, "maximum": 1},
    "height": {"type": "number", "exclusiveMinimum": 2.5, "maximum": 3.75},
    "minutes": {"type": "integer", "multipleOf": 15, "minimum": 15, "maximum": 90},
    "weight": {"type": "number"},
    "active": {"type": "boolean"},
    "mood": {"enum": ["glad", "sad", 'so "so"', None]},
    "颜色": {"type": "string", "enum": ["红", "绿", "蓝"]},
    "姓名": {"type": "string", "pattern": "^[一-龥]{2,3}$"},
    "version": {"const": 2},
    "zip": {"type": "string", "pattern": r"^\d{5}$"},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "room": {"type": "string", "pattern": "[0-9]", "maxLength": 6},
    "file": {"type": "string", "pattern": r"^\w{1,8}\.(py|js)$"},
    "login": {"type": "string", "pattern": "^[a-z]+$", "minLength": 3, "maxLength": 5},
    "day": {"type": "string", "format": "date"},
    "email": {"type": "string", "format": "email"},
    "host": {"type": "string", "format": "ipv4"},
    "note": {"anyOf": [{"type": "string", "maxLength": 8}, {"type": "null"}]},
    "id": {"oneOf": [{"type": "integer", "minimum": 1, "maximum": 99}, {"type": "boolean"}]},
    "level": {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 7}]},
    "point": {
        "type": "array",
        "prefixItems": [{"type": "integer"}, {"enum": ["N"]}],
        "minItems": 2,
        "maxItems": 2,
    },
    "days": {"type": "array", "items": {"enum": ["Mon", "Tue", "Wed"]}, "uniqueItems": True, "minItems": 2},
    "flags": {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 1},
    "title": {"type": "string", "maxLength": 5000},
}


def patterns() -> list[tuple[str, str]]:
    """Each pattern alone, then 74 pairs of them."""
    chance, cases = random.Random(0), dict(PATTERNS)
    parts = [name for name, pattern in PATTERNS.items() if "(?i)" not in pattern]
    while len(cases) < 110:
        first, second = chance.sample(parts, 2)
        word, joint = chance.choice([("and", ", "), ("and", r" \| "), ("or", "|")])
        cases[f"{first} {word} {second}"] = f"(?:{PATTERNS[first]}){joint}(?:{PATTERNS[second]})"
    return list(cases.items())


def schemas() -> list[tuple[str, dict[str, Any]]]:
    """Each value in an object of its own, then pairs of them in six shapes."""
    chance = random.Random(0)
    cases = [(name, _object({name: value})) for name, value in VALUES.items()]
    while len(cases) < 110:
        first, second = chance.sample(list(VALUES), 2)
        one, two = {first: VALUES[first]}, {second: VALUES[second]}
        link = {"next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}}
        tagged = [_object({"kind": {"const": "a"}, **one}), _object({"kind": {"const": "b"}, **two})]
        shapes = [
            _object(one | two),
            _object(one | two) | {"required": [second]},
            _object(one | {"more": {"$ref": "#/$defs/More"}}) | {"$defs": {"More": _object(two)}},
            {"type": "array", "items": _object(one), "minItems": 1, "maxItems": 2},
            {"oneOf": tagged},
            {"$ref": "#/$defs/Node", "$defs": {"Node": _object(one | link) | {"required": [first]}}},
        ]
        case = (f"{first} and {second}", shapes[len(cases) % len(shapes)])
        if all(case[1] != schema for _, schema in cases):
            cases.append(case)
    return cases


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
