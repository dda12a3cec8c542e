"""The cards on the PCI bus, and the IOMMU and bridge settings that affect their traffic."""

from __future__ import annotations

import struct
from pathlib import Path

from glm_server.diagnostics.finding import Finding
from glm_server.machine.driver import text_of

_NVIDIA, _DISPLAY = "0x10de", "0x03"
_EXTENDED_CAPABILITIES, _ACS, _ACS_REDIRECTS = 0x100, 0x000D, 0b1100
_OPT_IN = "set glm_server_iommu and glm_server_disable_acs, and run the playbook"


def nvidia_cards(root: Path) -> list[Path]:
    return [
        device.resolve()
        for device in sorted(root.glob("sys/bus/pci/devices/*"))
        if text_of(device / "vendor") == _NVIDIA
        and (text_of(device / "class") or "").startswith(_DISPLAY)
    ]


def check_link_widths(cards: list[Path]) -> Finding:
    widths = {
        card.name: [int(text_of(card / f"{kind}_link_width") or 0) for kind in ("current", "max")]
        for card in cards
    }
    narrow = [
        f"{name} has {now} of {most} lanes" for name, (now, most) in widths.items() if now < most
    ]
    if narrow:
        remedy = "move it to a full x16 slot, and check the riser and the BIOS's bifurcation"
        return Finding("PCIe width", "warn", "; ".join(narrow), remedy)
    if not any(most for _, most in widths.values()):
        return Finding("PCIe width", "skip", "the kernel does not say")
    return Finding("PCIe width", "ok", ", ".join(f"x{now}" for now, _ in widths.values()))


def check_binding(cards: list[Path]) -> Finding:
    drivers = {card.name: (card / "driver").resolve().name for card in cards}
    held = {card: name for card, name in drivers.items() if name not in ("nvidia", "driver")}
    if not held:
        return Finding("cards", "ok", f"{len(cards)} on the PCI bus")
    detail = "; ".join(f"{name} holds {card}" for card, name in held.items())
    remedy = "take the cards out of vfio-pci's ids, or blacklist nouveau, and reboot"
    return Finding("cards", "warn" if "nvidia" in drivers.values() else "fail", detail, remedy)


def check_iommu(cards: list[Path]) -> Finding:
    modes = [text_of(card / "iommu_group/type") or "off" for card in cards]
    if len(cards) > 1 and any(mode.startswith("DMA") for mode in modes):
        detail = "it translates the cards' traffic, which slows or breaks peer-to-peer copies"
        return Finding("iommu", "warn", detail, f"boot with iommu=pt: {_OPT_IN}")
    return Finding("iommu", "ok", ", ".join(sorted(set(modes))))


def check_acs(cards: list[Path]) -> Finding:
    if len(cards) < 2:
        return Finding("acs", "skip", "one card has no peer-to-peer traffic")
    bridges = {up for card in cards for up in card.parents if (up / "config").exists()}
    spaces = {bridge.name: (bridge / "config").read_bytes() for bridge in sorted(bridges)}
    if any(len(space) < _EXTENDED_CAPABILITIES for space in spaces.values()):
        return Finding("acs", "skip", "only root on the host can read the bridges' settings")
    if redirecting := [name for name, space in spaces.items() if _redirects(space)]:
        detail = f"{', '.join(redirecting)} send peer-to-peer traffic through the CPU"
        return Finding("acs", "warn", detail, f"turn ACS off in the firmware, or {_OPT_IN}")
    return Finding("acs", "ok", "no bridge redirects peer-to-peer traffic")


def _redirects(space: bytes) -> bool:
    offset, seen = _EXTENDED_CAPABILITIES, set()
    while _EXTENDED_CAPABILITIES <= offset <= len(space) - 8 and offset not in seen:
        seen.add(offset)
        kind, link, _, control = struct.unpack_from("<4H", space, offset)
        if kind == _ACS:
            return bool(control & _ACS_REDIRECTS)
        offset = link >> 4 & ~3
    return False
