import re
from pathlib import Path

MANUAL = (Path(__file__).parents[2] / "docs" / "admin.md").read_text(encoding="utf-8")


def test_manual_lists_exactly_the_metrics_that_there_are(gateway, admin):
    served = re.findall(r"# TYPE llm_server_(\w+) (\w+)", gateway.get("/metrics", key=admin.key).text)
    rows = re.findall(r"(?m)^\| (.+) \| (counter|gauge|histogram) \|", MANUAL)
    assert set(served) == {(name, kind) for names, kind in rows for name in re.findall(r"`(\w+)`", names)}
