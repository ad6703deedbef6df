import json

import pytest


@pytest.fixture
def file(tmp_path):
    def write(content, name="input.txt"):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write
