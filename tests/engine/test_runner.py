import itertools
from types import SimpleNamespace

import torch

from tenure.engine.api import Holder
from tenure.engine.execution.runner import ModelRunner
from tenure.engine.execution.step import Memo, Run
from tenure.engine.kv.tables import PageRef, PageTable


def test_the_kernels_get_exactly_each_steps_table_and_the_same_list_while_it_only_grows():
    seen, memo = [], Memo()

    def run(spans, pools, adapters):
        [table] = spans[0].tables
        seen.append((table, (table.first, list(table))))
        return torch.zeros(0, 1)

    runner = ModelRunner(SimpleNamespace(run=run), None, None, 1, has_states=False)
    tables = [(0, [3]), (0, [3, 4]), (0, [3, 4]), (0, [4, 3, 5]), (0, [4]), (1, [4]), (1, [4, 6]), (2, [6])]
    for first, pages in tables:
        table = PageTable(tuple(PageRef(page, 1) for page in pages), first)
        runner.run([Run(Holder(1, 0, 0), "a", (table,), 0, [0], None, memo=memo)])
    assert [pages for _, pages in seen] == tables
    kept = [one is next_one for (one, _), (next_one, _) in itertools.pairwise(seen)]
    assert kept == [True, True, False, False, False, True, False]
