import re
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs" / "admin.md").read_text(encoding="utf-8")


def test_manual_lists_exactly_the_metrics_that_there_are(gateway, admin):
    served = re.findall(r"# TYPE llm_server_(\w+) (\w+)", gateway.get("/metrics", key=admin.key).text)
    rows = re.findall(r"(?m)^\| (.+) \| (counter|gauge|histogram) \|", MANUAL)
    assert set(served) == {(name, kind) for names, kind in rows for name in re.findall(r"`(\w+)`", names)}


@pytest.mark.parametrize(("route", "rows"), [("requests", "requests"), ("log", "actions")])
def test_manual_lists_exactly_the_fields_of_a_request_and_of_an_action(gateway, admin, route, rows):
    assert gateway.chat().ok and admin.call("DELETE", "caches/response").ok
    (listed,) = re.findall(rf"`{rows}`, newest first, each with (.*) \|", MANUAL)
    assert set(admin.get(route)[rows][0]) == set(re.findall(r"`(\w+)`", listed))
