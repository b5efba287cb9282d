import pytest

from frmstan.readers.files import read_table
from frmstan.readers.options import ReadOptions


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    """Return a function that writes `content` to a file, and reads `columns` from it with `options`."""
    path = tmp_path_factory.mktemp("files") / "table"

    def write_and_read(content, columns=("y", "x", "arm"), **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, ReadOptions(**options), columns)

    return write_and_read
