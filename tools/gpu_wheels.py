"""The wheels that `make gpu-report` needs on a machine without a network. Only `pack` needs more than pip.

python tools/gpu_wheels.py pack FOLDER [PYTHON_VERSION]   download and check them, for x86-64 Linux
python tools/gpu_wheels.py unpack FOLDER SITE             install them in SITE, a folder for PYTHONPATH
"""

import email
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAX_BYTES = 50_000_000
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]  # glibc 2.35


class WheelError(Exception):
    pass


def pack(folder: Path, python: str = "3.12") -> None:
    with tempfile.TemporaryDirectory() as downloads:
        target = [f"--python-version={python}", "--implementation=cp", *(f"--platform={name}" for name in _PLATFORMS)]
        lists = [f"--requirement={ROOT}/requirements/gpu-wheels.txt", f"--constraint={ROOT}/requirements/lock.txt"]
        _pip("download", "--no-deps", "--only-binary=:all:", f"--dest={downloads}", *target, *lists)
        wheels = sorted(Path(downloads).glob("*.whl"))
        check(wheels, _project()["dependencies"], python)
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.whl"):  # two versions of one package would stop the install
            old.unlink()
        for wheel in wheels:
            shutil.copy(wheel, folder)
        print(f"{len(wheels)} wheels for Python {python} in {folder}: {_size_bytes(wheels) / 1e6:.1f} MB")


def check(wheels: list[Path], dependencies: list[str], python: str) -> None:
    """They are small enough, and whatever they or kvtier need is among them or on the machine."""
    from packaging.requirements import Requirement

    if (size_bytes := _size_bytes(wheels)) >= MAX_BYTES:
        raise WheelError(f"the wheels have {size_bytes / 1e6:.1f} MB; they must stay under {MAX_BYTES / 1e6:.0f} MB")
    needs, packed = {"kvtier": dependencies}, {}
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as files:
            (name,) = (name for name in files.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            metadata = email.message_from_bytes(files.read(name))
        packed[_normal(metadata["Name"])] = metadata["Version"]
        needs[metadata["Name"]] = metadata.get_all("Requires-Dist", [])
    lines = (ROOT / "requirements/gpu-machine.txt").read_text().splitlines()
    there = {"torch", *(_normal(Requirement(line).name) for line in lines if line and not line.startswith("#"))}
    machine = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": "linux", "extra": ""}
    for owner, texts in needs.items():
        for need in map(Requirement, texts):
            name = _normal(need.name)
            met = need.specifier.contains(packed[name], prereleases=True) if name in packed else name in there
            if not met and (not need.marker or need.marker.evaluate(machine)):
                raise WheelError(f"{owner} needs {need}, which is not packed; add it to requirements/gpu-wheels.txt")


def unpack(folder: Path, site: Path) -> None:
    """A Python that has kvtier installed needs none of them. Otherwise kvtier runs from the tree."""
    if any(importlib.metadata.distributions(name="kvtier")):
        return
    if not (wheels := sorted(folder.glob("*.whl"))):
        raise WheelError(
            f"{sys.executable} lacks kvtier, and {folder} has no wheels; "
            "run `make gpu-wheels` on a machine with a network, and bring that folder along"
        )
    _pip("install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", f"--target={site}", *map(str, wheels))
    version = _project()["version"]  # a router reports it
    (info := site / f"kvtier-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kvtier\nVersion: {version}\n")


def _project() -> dict:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _size_bytes(wheels: list[Path]) -> int:
    return sum(wheel.stat().st_size for wheel in wheels)


def _pip(command: str, *arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", command, "--quiet", "--disable-pip-version-check"]
    if (done := subprocess.run([*pip, *arguments], capture_output=True, text=True)).returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise WheelError(f"pip {command} failed under Python {sys.version.split()[0]}: {reason}")


if __name__ == "__main__":
    try:
        match sys.argv[1:]:
            case ["pack", folder, *python] if len(python) < 2:
                pack(Path(folder), *python)
            case ["unpack", folder, site]:
                unpack(Path(folder), Path(site))
            case _:
                sys.exit(__doc__)
    except WheelError as error:
        sys.exit(f"error: {error}")
