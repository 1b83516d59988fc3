"""What the host does for a step: it sends only what is new, and waits only once."""

import gc
import random

import torch

from tenure.kernels.interface import Buffer, Embed, KvLayout, Span
from tenure.kernels.page_list import PageList


def test_tables_on_the_device_stay_right_as_sequences_grow_come_and_go(kernels):
    from tenure.kernels.gpu.tables import Tables

    tables, chance, live = Tables(16, kernels.device), random.Random(0), []
    for _ in range(300):
        live = [table for table in live if chance.random() > 0.03] + [PageList()] * (chance.random() < 0.3)
        for table in live:
            table.extend(chance.choices(range(10**6), k=chance.randrange(not table, 3)))
        step = chance.choices(live, k=len(live))
        for table, start in zip(step, tables.place(step), strict=True):
            assert tables.pages[start : start + len(table)].tolist() == list(table)


def test_only_a_tables_new_entries_are_sent(kernels):
    from tenure.kernels.gpu.tables import Tables

    tables, table = Tables(4096, kernels.device), PageList(range(1000))
    [start] = tables.place([table])
    tables.pages.fill_(-1)
    table.extend([7])
    assert tables.place([table]) == [start]
    assert tables.pages[tables.pages != -1].tolist() == [7]


def test_each_side_of_a_transfer_makes_its_own_checksums_in_one_wait(kernels, monkeypatch):
    from tenure.kernels.gpu.checksum import Crc32c

    waits, checksums = [], Crc32c.__call__
    monkeypatch.setattr(Crc32c, "__call__", lambda own, copies: waits.append(len(copies)) or checksums(own, copies))
    memory = kernels.memory(3, 4, KvLayout((2,), 8, torch.float32))
    memory.kv.normal_()
    copies = [memory.gather(page, 4) for page in range(3)]
    sent = [copy.crc32c() for copy in copies]
    memory.finish()
    copies[1].words[5] ^= 1
    assert [copy.crc32c() == own for copy, own in zip(copies, sent, strict=True)] == [True, False, True]
    assert waits == [3, 3]


def test_the_collector_does_not_run_while_a_step_is_launched(kernels, monkeypatch):
    from tenure.kernels.gpu import rowwise

    enabled = []
    monkeypatch.setattr(rowwise, "take_rows", lambda *_: enabled.append(gc.isenabled()))
    program = kernels.compile([Embed(torch.ones(4, 4), Buffer(4))], torch.float32, 4)
    program.run([Span([1, 2], 0, [[0]], 1)], [torch.zeros(2, 0, 2, 0, 4, 0, device=kernels.device)])
    assert (enabled, gc.isenabled()) == ([False], True)
