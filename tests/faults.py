"""Breaking a simulated machine, and giving it devices for passthrough."""

import os
import stat

GPU_IS_LOST, UNKNOWN_ERROR = 15, 999


def set_fault(folder, card, call, outcome):
    (folder / "faults").mkdir(exist_ok=True)
    path = folder / "faults" / f"{card}.{call}"
    path.write_text(str(outcome))
    return path


def raise_xid(folder, card, xid):
    (folder / "faults").mkdir(exist_ok=True)
    with (folder / "faults/xids").open("a") as file:
        print(card, xid, file=file)


class Sysfs:
    """The kernel's layout, with its links, under a machine's folder."""

    def __init__(self, folder):
        self.sys, self.dev = folder / "sys", folder / "dev"
        self.group_node("vfio")

    def group_node(self, name):
        (self.dev / "vfio").mkdir(parents=True, exist_ok=True)
        path = self.dev / "vfio" / str(name)
        if not path.exists() and os.geteuid() == 0:
            os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(1, 3))
        elif not path.exists():
            path.touch()

    def pci(self, address, group, device="20b0", kind="030200", driver="vfio-pci", **files):
        folder = self.sys / "devices/pci0000:00" / address
        folder.mkdir(parents=True)
        files = {"vendor": "0x10de", "device": f"0x{device}", "class": f"0x{kind}", **files}
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")
        self._link(self.sys / "bus/pci/devices" / address, folder)
        self.bind(folder, driver)
        self._join(folder, group)
        return folder

    def bind(self, folder, driver):
        (folder / "driver").unlink(missing_ok=True)
        if driver:
            self._link(folder / "driver", self.sys / "bus/pci/drivers" / driver)

    def mdev(self, parent, uuid, name, group):
        kind = parent / "mdev_supported_types" / f"nvidia-{len(name)}"
        self._link(parent / uuid / "mdev_type", kind)
        (kind / "name").write_text(f"{name}\n")
        self._link(self.sys / "bus/mdev/devices" / uuid, parent / uuid)
        self._join(parent / uuid, group)

    def _join(self, folder, group):
        if group is not None:
            members = self.sys / f"kernel/iommu_groups/{group}/devices"
            self._link(members / folder.name, folder)
            self._link(folder / "iommu_group", members.parent)
            self.group_node(group)

    def _link(self, link, target):
        link.parent.mkdir(parents=True, exist_ok=True)
        target.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))
