"""Where this process's control groups are, in cgroup v1 and v2. A limit of any group above it holds too."""

import re
from pathlib import Path

PROC = Path("/proc/self")


def cgroup_folders(controller: str, proc: Path = PROC) -> list[Path]:
    """The folders that may hold the controller's files: the process's own group, then each visible one above it."""
    try:
        groups, mounts = ((proc / name).read_text(errors="surrogateescape") for name in ("cgroup", "mountinfo"))
    except OSError:
        return []
    # ID:CONTROLLERS:PATH. Version 2 has one line, with no controllers, which counts for what version 1 does not have.
    paths = {name: path for names, path in re.findall(r"^\d+:(.*?):(.*)$", groups, re.M) for name in names.split(",")}
    hierarchy = controller if controller in paths else ""
    if hierarchy not in paths:
        return []
    own, folders = Path(paths[hierarchy]), []
    for root, top, kind, options in re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", mounts, re.M):
        if (kind == "cgroup" and controller in options.split(",")) if hierarchy else kind == "cgroup2":
            # A container is often shown only its own part of the hierarchy, which starts at `root`.
            root, top = _unescaped(root), _unescaped(top)
            below = own.relative_to(root) if own.is_relative_to(root) else None
            if below is not None and ".." not in below.parts:
                folders += [top / part for part in (below, *below.parents)]
    return folders


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path))
