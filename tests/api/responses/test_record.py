from tests.support.stored import events_of, respond, send

SETTINGS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "truncation", "max_tool_calls")
DEFAULTS = [1, 1, 0, 0, "auto", None]
FORMAT = {"type": "json_schema", "name": "o", "schema": {"type": "object"}}


def settings_of(response):
    return [response[name] for name in SETTINGS]


def test_every_response_object_has_each_setting(gateway):
    objects = [event["response"] for event in events_of(send(gateway, stream=True)) if "response" in event]
    assert list(map(settings_of, objects)) == [DEFAULTS] * 3
    given = [0, 0.5, 1, -1, "disabled", 3]
    assert settings_of(respond(gateway, **dict(zip(SETTINGS, given, strict=True)))) == given


def test_schema_format_has_no_null(gateway):
    gateway.engine.reply = "{}"
    echoed = respond(gateway, text={"format": FORMAT})["text"]["format"]
    assert echoed == FORMAT | {"description": "", "strict": False}


def test_stored_response_keeps_its_settings(gateway):
    assert settings_of(gateway.get(f"/v1/responses/{respond(gateway)['id']}").json()) == DEFAULTS
