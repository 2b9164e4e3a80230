from llm_server.api.responses.tools import GivenTool, described, toolset


def test_a_function_is_strict_only_if_it_says_so():
    given = [GivenTool(name="a", strict=True), GivenTool(name="b"), GivenTool("custom", "c")]
    assert [tool.strict for tool in toolset(described(given), "auto", True).tools] == [True, False, False]
