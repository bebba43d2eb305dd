"""What /proc/self and /sys/fs/cgroup show of a container."""

V2 = "30 24 0:26 {root} {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "40 36 0:36 {root} {top} rw,relatime - cgroup cgroup rw,{controllers}"


def container(folder, groups, mounts, files):
    """Returns its /proc/self. `mounts` has (template, root, folder of the mount); paths are within `folder`."""
    lines = ["22 1 254:0 / / rw,relatime - ext4 /dev/vda rw"]
    for template, root, top in mounts:
        lines.append(template.format(root=root, top=str(folder / top).replace(" ", "\\040"), controllers=top))
    for name, text in {"self/cgroup": groups, "self/mountinfo": "\n".join(lines), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder / "self"
