import subprocess
import sys

import pytest

import kvtier


def test_the_disk_process_loads_no_grpc():
    code = "import sys, kvtier.disk_process.process; sys.exit('grpc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_public_name_imports_and_no_other():
    assert [getattr(kvtier, name).__name__ for name in kvtier.__all__] == kvtier.__all__
    with pytest.raises(ImportError):
        from kvtier import Store  # noqa: F401
