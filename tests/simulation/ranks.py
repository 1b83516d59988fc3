"""A weightless worker that is a group of ranks. The group, its ranks and their split pool are the product's own.

Every rank holds a copy of each slot, as with latent attention. The ranks take turns to supply the next token, so a
wrong page on any of them changes the answer.
"""

from collections import deque
from dataclasses import replace

import torch

from tenure.engine.execution.executor import Executor
from tenure.engine.ranks.group import PATIENCE_SECONDS, RankGroup
from tenure.engine.ranks.rank import Rank
from tenure.engine.ranks.split import SplitMemory, SplitProgram
from tenure.kernels.interface import KvLayout, Span
from tenure.kernels.page_list import PageList
from tenure.ops.loading.weightless import TokenMemory, WeightlessRunner

FAULTS = "rank died", "rank hung", "rank skipped a command", "rank took another page", "rank's part corrupted"
RARITY = {"run": 30, "zero": 20, "scatter": 8}  # of a fault in each command, against other faults


class SimulatedFollower:
    def __init__(self, world, rank):
        self.world, self.rank, self.group = world, rank, None
        self.hung_seconds = None
        self._answers, self._ending = deque(), None

    def send(self, command):
        method, arguments, wants_answer = command
        if self._ending is not None:
            raise BrokenPipeError
        if self.hung_seconds is not None:
            return
        if method in RARITY and self.world.chance.random() < self.world.fault_rate / RARITY[method]:
            arguments = self._after_a_fault(method, arguments)
        if arguments is not None:
            answer = getattr(self.rank, method)(*arguments)
            self._answers.extend([answer] * wants_answer)

    def receive(self):
        if self._ending is not None:
            raise EOFError
        while self.hung_seconds is not None:  # the leader waits, and its clock goes on
            self.hung_seconds += 1
            assert self.hung_seconds <= PATIENCE_SECONDS + 1, "a hung rank was not noticed in time"
            self.group.tick()
        return self._answers.popleft()

    def ending(self):
        return self._ending

    def kill(self):
        self._ending = self._ending or ""

    def _after_a_fault(self, method, arguments):
        """The arguments that the rank then obeys, or None if it does nothing."""
        possible = FAULTS[: {"run": 3, "zero": 4, "scatter": 5}[method]]
        fault = self.world.chance.choice([*possible, *possible[3:] * 2])  # fewer commands can have the last two
        self.world.counts[fault] += 1
        if fault == "rank died":
            self._ending = "died"
        elif fault == "rank hung":
            self.hung_seconds = 0
        elif fault == "rank took another page":
            pool, page, *rest = arguments
            return pool, page - 1 if page else 1, *rest
        elif fault == "rank's part corrupted":
            return *arguments[:-1], arguments[-1][:-1] + bytes([arguments[-1][-1] ^ 1])
        return None


class _TokenProgram:
    """Stores the tokens of each span as they are."""

    def run(self, spans, pools, adapters=None):
        [(values, start, [table], *_)], [kv] = spans, pools
        for position, value in enumerate(values, start):
            kv[table[position // kv.shape[1] - table.first], position % kv.shape[1]] = value


class _SplitRunner(WeightlessRunner):
    def __init__(self, program, memories, copies, runtime):
        """`copies` has each rank's memories, of which any for adapters is the last."""
        groups = len(runtime.groups)
        parts = [(runtime.groups, own[:groups], runtime.vocabulary, *own[groups:]) for own in copies]
        super().__init__(*parts[0])
        self._program, self._memories = program, memories
        self._readers = [WeightlessRunner(*own) for own in parts]

    def _store(self, group, table, start, values):
        pages = PageList((ref.page for ref in table.pages), table.first)
        self._program.run([Span(values, start, [pages], 0)], [self._memories[group].kv])

    def _next_token(self, run, tokens):
        return self._readers[(run.start + len(tokens)) % len(self._readers)]._next_token(run, tokens)


class Ranks:
    def __init__(self, world, count):
        self.world, self.copies = world, []
        self.ranks = [Rank(number, count, seed=0) for number in range(count)]
        self.followers = [SimulatedFollower(world, rank) for rank in self.ranks[1:]]
        self.group = world.group_class(self.ranks[0], self.followers, lambda: 0)
        for follower in self.followers:
            follower.group = self.group

    @property
    def hung_seconds(self):
        return max(follower.hung_seconds or 0 for follower in self.followers)

    def split(self, runtime):
        key = self._give_each([_TokenProgram() for _ in self.ranks])
        program = SplitProgram(self.group, key, None)
        executors = {role: self._executor(own, program, runtime) for role, own in runtime.executors.items()}
        return replace(runtime, executors=executors)

    def _executor(self, executor, program, runtime):
        """One rank gets as many pages as a lone one has, and the others get more."""
        lone, groups = [*executor.memories, *filter(None, [executor.adapter_memory])], len(runtime.groups)
        extras, layout = self.world.chance.sample(range(len(self.ranks)), len(self.ranks)), KvLayout((), 1, torch.int32)
        copies = [[TokenMemory(memory.pages + extra, memory.page_size) for memory in lone] for extra in extras]
        self.copies += [memory for own in copies for memory in own]
        memories = [
            SplitMemory(
                self.group, self._give_each(all_), all_[0].kv, [m.pages for m in all_], all_[0].page_size, layout
            )
            for all_ in zip(*copies, strict=True)
        ]
        runner = _SplitRunner(program, memories, copies, runtime)
        return Executor(memories[:groups], runner, self.group, adapter_memory=next(iter(memories[groups:]), None))

    def _give_each(self, things):
        key = self.group.new_key()
        for rank, thing in zip(self.ranks, things, strict=True):
            rank.held[key] = thing
        return key


class Careless(RankGroup):
    """Goes on although its ranks have done different things."""

    def require_agreement(self):
        pass
