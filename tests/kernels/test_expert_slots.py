"""The experts' cache, against a plain LRU."""

import random

import pytest
import torch

from glm_server.kernels.pinning import local_cores, pinned_bytes
from glm_server.kernels.slot_table import SlotTable, sections_of

SIZES = 64, 16, 4


def plain_lru(slots, asked, now):
    """`slots` holds [last use, index, expert] for each. Returns the hits."""
    hits = [slot for slot in slots if slot[2] in asked]
    for slot in hits:
        slot[0] = now
    missing = sorted(asked - {slot[2] for slot in hits})
    for expert, slot in zip(missing, sorted(it for it in slots if it[0] < now), strict=False):
        slot[0], slot[2] = now, expert
    return len(hits)


@pytest.mark.parametrize(("experts", "count"), [(4, 1), (7, 2), (20, 9), (6, 6)])
def test_steps_with_duplicates_padding_and_overflow(ops, device, experts, count):
    draw, table = random.Random(experts), SlotTable.empty(experts, count, device)
    ram = pinned_bytes(experts * sum(SIZES), device).random_(256)
    slots, staging = (ram.new_zeros(n * sum(SIZES), device=device) for n in (count, experts))
    model, counts = [[0, index, -1] for index in range(count)], [0, 0]
    for now in range(1, 40):
        rows = [draw.choices(range(-1, experts), k=2) for _ in range(draw.choice([1, 1, 2, 9]))]
        live, evicts = [draw.random() < 0.8 for _ in rows], draw.random() < 0.8
        wanted = [[it if own else -1 for it in row] for row, own in zip(rows, live, strict=True)]
        asked = {expert for row in wanted for expert in row} - {-1}
        hits = plain_lru(model if evicts else [it[:] for it in model], asked, now)
        counts = [counts[0] + hits, counts[1] + len(asked) - hits]

        spills = not evicts or len(asked) > count or draw.random() < 0.2
        routes = torch.tensor(rows, dtype=torch.int32, device=device)
        places = torch.tensor(live, device=device) * 64
        ids, copies = ops.admit_experts(routes, places, table, evicts, spills)
        staging.zero_()
        for listed, *ends in [
            *zip(copies, (ram, ram, slots), (slots, staging, staging), strict=True)
        ][: 3 if spills else 1]:
            ops.copy_experts(listed, *ends, SIZES)

        assert table.expert_in.tolist() == [slot[2] for slot in model]
        assert table.counts.tolist() == counts
        wanted, ids = torch.tensor(wanted), ids.cpu()
        assert torch.equal(ids < 0, wanted < 0)
        held = sections_of((staging if spills else slots).cpu(), SIZES)
        for found, original in zip(held, sections_of(ram, SIZES), strict=True):
            assert torch.equal(found[ids[ids >= 0]], original[wanted[wanted >= 0]])


def test_a_cards_cores_are_read_from_its_list(tmp_path):
    (card := tmp_path / "sys/bus/pci/devices/0000:41:00.0").mkdir(parents=True)
    (card / "local_cpulist").write_text("0-2,8\n")
    assert local_cores(card.name, tmp_path) == {0, 1, 2, 8}
    assert local_cores("0000:01:00.0", tmp_path) == set()
