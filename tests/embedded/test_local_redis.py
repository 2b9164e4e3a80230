import os

import pytest

from llm_server.embedded.local_redis import program_for
from tests.support.parts import program
from tests.support.serving import llm_server


@pytest.mark.parametrize(
    ("first", "later"), [("valkey-server", "redis-server"), ("redis-server", "valkey-server")]
)
def test_data_folder_opens_after_the_other_server_is_installed(tmp_path, first, later):
    def with_only(name):
        folder = tmp_path / name
        folder.mkdir()
        (folder / name).symlink_to(program(name))
        return os.environ | {"PATH": str(folder)}

    data = ["--data-dir", tmp_path / "data"]
    llm_server("keys", "create", "ann", *data, env=with_only(first))
    assert program_for(tmp_path / "data" / "redis") == first
    assert "ann" in llm_server("keys", "list", *data, env=with_only(later)).stdout
