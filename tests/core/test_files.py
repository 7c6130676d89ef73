import pytest

import mra_torch as mra
from mra_torch.core.files import atomic


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(mra.OutputError, match="No space"), atomic(tmp_path / "a") as path:
        path.write_text("half")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
