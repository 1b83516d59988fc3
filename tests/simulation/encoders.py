"""A world whose model gives vectors. It has no decode worker, so the faults in tables and bits strike at prefill."""

from functools import partial

from tenure.engine.kv.tables import PageTable
from tests.simulation.world import World
from tests.support.rig import as_vector_model, expected_vector, groups_of

FAULTS = "foreign page in table", "pages swapped", "prompt divided", "bit flipped"


class EncoderWorld(World):
    """One world in three has a decoder that pools its last token, with any cache groups and a prefix cache."""

    task = "embed"

    @property
    def is_bidirectional(self):
        return self.seed % 3 != 2

    def new_groups(self):
        return groups_of(["all"], self.page_size) if self.is_bidirectional else super().new_groups()

    def new_runtime(self):
        self.adapters.pool_pages = 0
        runtime = as_vector_model(super().new_runtime(), self.task, 8, bidirectional=self.is_bidirectional)
        runner = runtime.executors["prefill"].runner
        runner.run = partial(self._run, runner.run)
        return runtime

    def boot(self, name):
        super().boot(name)
        for worker in self.processes[name].workers:
            pages = worker.core.scheduler._pages
            pages.prepare = partial(self._prepare, pages, pages.prepare)

    def new_max_tokens(self):
        return 0

    def expected(self, client, length):
        return [expected_vector(client.prompt, groups=self.groups)][:length]

    def _run(self, run_all, runs):
        results = run_all(runs)
        for run in runs:
            client = self.clients[run.holder.request]
            if run.start and self.is_bidirectional:
                self.truth.left_out(run)
            may_flip = run.sample_for and client.is_watched and not (run.holder.is_recheck or self.visible_only)
            if may_flip and self.chance.random() < 3 * self.fault_rate:
                [sample] = results[run.holder]
                results[run.holder] = [sample._replace(vector=bytes([sample.vector[0] ^ 1]) + sample.vector[1:])]
                client.has_flipped_bit = True
                self.counts["bit flipped"] += 1
        return results

    def _prepare(self, pages, prepare, context):
        """A scheduler's own bug, just before G4 is asked."""
        room, chance = prepare(context), self.chance
        if not self.is_bidirectional or context.holder.is_recheck or chance.random() >= 4 * self.fault_rate:
            return room
        [table], fault = context.tables, chance.choice(FAULTS[:3])
        refs, others = list(table.pages), [one for one in pages._contexts.values() if one is not context]
        if fault == "foreign page in table" and others:
            refs[chance.randrange(len(refs))] = chance.choice(chance.choice(others).tables[0].pages)
        elif fault == "pages swapped" and len(refs) > 1:
            refs[0], refs[-1] = refs[-1], refs[0]
        elif fault == "prompt divided" and room > 1:
            room = chance.randrange(1, room)
        else:
            return room
        context.tables = (PageTable(tuple(refs)),)
        self.counts[fault] += 1
        self.clients[context.holder.request].meddled_with = True
        return room
