from types import SimpleNamespace

import torch

from tenure.engine.api import Holder
from tenure.engine.execution.runner import ModelRunner
from tenure.engine.execution.step import Memo, Run
from tenure.engine.kv.tables import PageRef


def test_the_kernels_get_exactly_each_steps_table_and_the_same_list_while_it_only_grows():
    seen, memo = [], Memo()

    def run(spans, kv):
        seen.append((spans[0].pages, list(spans[0].pages)))
        return torch.zeros(0, 1)

    runner, tables = ModelRunner(SimpleNamespace(run=run), None, None, 1), [[3], [3, 4], [3, 4], [4, 3, 5], [4]]
    for pages in tables:
        table = tuple(PageRef(page, 1) for page in pages)
        runner.run([Run(Holder(1, 0, 0), "a", table, 0, [0], None, memo=memo)])
    assert [pages for _, pages in seen] == tables
    assert [pages is seen[0][0] for pages, _ in seen] == [True, True, True, False, False]
