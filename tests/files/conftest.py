import pytest

from gpuslice.files.documents import fields_of, parse_documents
from gpuslice.files.reading import read_utf8


@pytest.fixture
def documents(tmp_path):
    def read(text):
        (path := tmp_path / "input").write_text(text)
        return [fields_of(each, "f") for each in parse_documents(read_utf8(path), "f")]

    return read
