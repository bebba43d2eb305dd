"""Makes the environment of `make test-vllm`: `python install.py FOLDER [VLLM_VERSION]`.

With a version, that is the makers' wheel without what only a GPU needs. Without, the environment sees the packages of
the Python that runs this, and adds only what is missing there.
"""

import email
import re
import site
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOR_GPUS = re.compile(
    r"torch|pynv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming", re.I
)
FOR_TESTS = ["hypothesis", "peft", "pytest", "pytest-asyncio", "pytest-timeout"]


def pip(folder, command, *arguments):
    subprocess.run([folder / "bin/python", "-m", "pip", command, "--quiet", *arguments], check=True)


def install_makers_wheel(folder, version):
    """Returns what else it needs."""
    with tempfile.TemporaryDirectory() as downloads:
        pip(folder, "download", "--no-deps", "--only-binary=:all:", f"--dest={downloads}", f"vllm=={version}")
        (wheel,) = Path(downloads).iterdir()
        with zipfile.ZipFile(wheel) as files:
            metadata = email.message_from_bytes(files.read(f"vllm-{version}.dist-info/METADATA"))
        pip(folder, "install", "--no-deps", "--no-compile", wheel)
    needs = [need for need in metadata.get_all("Requires-Dist") if "extra ==" not in need and not FOR_GPUS.match(need)]
    return [*needs, re.search(r"^torch==\S+", (ROOT / "requirements/lock.txt").read_text(), re.M)[0]]


def main(folder, version=None):
    stamp, wanted = folder / "installed", f"{sys.prefix} {version}\n{(ROOT / 'pyproject.toml').read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    venv.create(folder, clear=True, with_pip=True, symlinks=True)
    if not version:
        (packages,) = folder.glob("lib/python*/site-packages")
        lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
        (packages / "with_vllm.pth").write_text("".join(lines))
    needs = install_makers_wheel(folder, version) if version else []
    pip(folder, "install", "--no-compile", "--no-warn-conflicts", *needs, *FOR_TESTS, "--editable", ROOT)
    pip(folder, "install", "--no-compile", "--no-deps", "--requirement", ROOT / "requirements/templates.txt")
    stamp.write_text(wanted)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
