import pytest

import bvd_torch as bvd


@pytest.fixture
def read(tmp_path):
    def run(content, name="t.csv", target="kind", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return bvd.datasets.table(tmp_path / name, target, **options)

    return run
