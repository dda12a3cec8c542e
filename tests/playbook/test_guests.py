import pytest

from playbooks.plugins.filter.glm_packages import driver_packages, system_of_image
from playbooks.plugins.module_utils.glm_mounts import Mount, mounts_for
from playbooks.plugins.module_utils.glm_proxmox import newest_template

AVAILABLE = """
system          debian-13-standard_13.10-1_amd64.tar.zst                     amd64
system          debian-13-standard_13.10-1_arm64.tar.zst                     arm64
system          debian-13-standard_13.9-1_amd64.tar.zst                      amd64
system          debian-13-standard_14.tar.zst                                arm64
"""


@pytest.mark.parametrize(
    ("listing", "architecture", "name"),
    [
        (AVAILABLE, "amd64", "debian-13-standard_13.10-1_amd64.tar.zst"),
        (AVAILABLE, "arm64", "debian-13-standard_14.tar.zst"),
        ("local:vztmpl/debian-13-standard_13.6-1_arm64.tar.zst  1.00MB", "amd64", None),
        (
            "local:vztmpl/debian-13-mine.tar.gz  1.00MB",
            "amd64",
            "local:vztmpl/debian-13-mine.tar.gz",
        ),
    ],
)
def test_a_template_is_the_newest_for_this_host(listing, architecture, name):
    assert newest_template(listing, "debian-13", architecture) == name


def test_mounts_follow_links_and_include_datasets(tmp_path):
    pool, disk, models = (tmp_path / name for name in ("pool", "disk", "models"))
    (pool / "child").mkdir(parents=True)
    disk.mkdir()
    models.symlink_to(pool)
    (pool / "pulled").symlink_to(disk)
    mounted = ["/", str(pool), f"{pool}/child", f"{pool}/.zfs/snapshot/daily", f"{pool}2"]
    assert mounts_for({str(models): "ro", f"{models}/pulled": "rw"}, mounted) == [
        Mount(str(disk), str(disk), "rw", False),
        Mount(str(pool), str(models), "ro", True),
        Mount(f"{pool}/child", f"{models}/child", "ro", False),
    ]


@pytest.mark.parametrize(
    ("version", "library", "module"),
    [
        ("580.105.08", "libnvidia-compute-580", "nvidia-dkms-580-open"),
        (595.71, "libnvidia-compute", "nvidia-dkms-open"),
    ],
)
def test_ubuntus_names_end_in_the_branch_before_590(version, library, module):
    packages = driver_packages("Ubuntu", version)
    assert (packages["guest"], packages["host"][0]) == ([library], module)


@pytest.mark.parametrize(
    ("image", "system"),
    [
        ("", "ubuntu2404"),
        ("ubuntu/noble", "ubuntu2404"),
        ("local:vztmpl/debian-13-standard_13.1-2_amd64.tar.zst", "debian13"),
        ("/root/debian-mine.tar", ""),
    ],
)
def test_an_images_name_tells_its_system(image, system):
    assert system_of_image(image) == system
