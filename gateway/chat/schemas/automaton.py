"""Rewrites look-arounds, negations and intersections of regular expressions as one plain expression.

The expressions become an alternating finite automaton, that becomes a minimal DFA, and state elimination turns the DFA
back into an expression.

llguidance's `&` and `~` cannot do this job. They join only the terminals of a Lark grammar, which a JSON schema cannot
refer to, and they cannot state a look-behind, or a look-ahead inside a repetition. In a schema, llguidance intersects
the patterns of an `allOf`, so `patterns` leaves that to it wherever it can.
"""

import bisect
from collections import defaultdict
from typing import NamedTuple, TypeAlias

from tenure.gateway.chat.schemas import regex as rx
from tenure.gateway.chat.schemas.refusals import Budget

_MAX_NODES, _MAX_STATES, _MAX_CHARACTERS, _MAX_LOOK_AHEADS = 5000, 600, 50_000, 50
_TOO_COMPLEX = "is too complex to rewrite without look-arounds, negations or intersections"

# What the rest of the text must be like. A number stands for the node that must read the next character.
_State: TypeAlias = "bool | int | _Join"


class _Join(NamedTuple):
    operator: str  # "and", "or" or "not"
    operands: frozenset[_State]


class _Node(NamedTuple):
    following: list[int]
    test: rx.Characters | rx.LookBehind | None = None
    ahead: int | None = None  # the first node of a look-ahead's body
    negated: bool = False


class Automaton:
    """Accepts the texts in which `regex` matches at the start."""

    def __init__(self, regex: rx.Regex, budget: Budget) -> None:
        self._budget = budget
        self._nodes = [_Node([]), _Node([])]  # nodes 0 and 1 end a match. No state is 0 or 1, which equal the booleans.
        self._steps: dict[tuple[_State, int], _State] = {}
        self._start = self._closure(self._build(regex, 0), None, ())

    def accepts(self, text: str) -> bool:
        self._budget.spend(1 + len(text) // 4)
        state = self._start
        for character in text:
            state = self._step(state, ord(character))
        return _is_final(state)

    def determinized(self) -> tuple[list[list[tuple[int, int]]], list[_State], list[list[int]]]:
        """The DFA's letters, its states, and for each state and letter the number of the next state."""
        alphabet, states, table = self._alphabet(), [self._start], []
        numbers = {self._start: 0}
        for state in states:
            row = [self._step(state, letter[0][0]) for letter in alphabet]
            for target in row:
                if numbers.setdefault(target, len(states)) == len(states):
                    states.append(target)
            table.append([numbers[target] for target in row])
            if len(states) > _MAX_STATES:
                raise rx.RegexError(_TOO_COMPLEX)

        return alphabet, states, table

    def expression(self) -> str | None:
        """An expression that matches the whole of exactly these texts, or None if there are none."""
        alphabet, states, table = self.determinized()
        finals = list(map(_is_final, states))
        groups = self._equivalents(table, finals)
        edges = defaultdict[int, dict[int, str]](dict, {-1: {groups[0]: ""}})  # -1 is the entry, and -2 the exit
        for number, group in enumerate(groups):
            if group not in edges:
                letters = defaultdict[int, list[tuple[int, int]]](list)
                for letter, reached in zip(alphabet, table[number], strict=True):
                    letters[groups[reached]] += letter
                edges[group] = {to: rx.written(rx.Characters(rx.merged(spans))) for to, spans in letters.items()}
                edges[group] |= {-2: ""} if finals[number] else {}
        return self._eliminate(edges)

    def _add(self, node: _Node) -> int:
        self._budget.spend(1)
        if len(self._nodes) > _MAX_NODES:
            raise rx.RegexError(_TOO_COMPLEX)
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _build(self, regex: rx.Regex, then: int) -> int:
        match regex:
            case rx.Sequence(parts):
                for part in reversed(parts):
                    then = self._build(part, then)
                return self._add(_Node([then]))
            case rx.Alternation(options):
                return self._add(_Node([self._build(option, then) for option in options]))
            case rx.Repeat(body, least, most):
                first = self._add(_Node([then]))
                if most is None:
                    self._nodes[first].following.append(self._build(body, first))
                for _ in range((most or least) - least):
                    first = self._add(_Node([then, self._build(body, first)]))
                for _ in range(least):
                    first = self._build(body, first)
                return first
            case rx.LookAhead(body, negated):
                return self._add(_Node([then], ahead=self._build(body, 0), negated=negated))
        if (regex if isinstance(regex, rx.Characters) else regex.body).properties:
            raise rx.RegexError("has a Unicode property where only a plain class of characters is supported")
        return self._add(_Node([then], regex))

    def _closure(self, first: int, previous: int | None, inside: tuple[int, ...]) -> _State:
        """Follows every edge that reads nothing. `inside` holds the look-aheads that were passed on the way here."""
        if len(inside) > _MAX_LOOK_AHEADS:
            raise rx.RegexError(_TOO_COMPLEX)
        options, pending, seen = list[_State](), [first], set(inside)
        while pending:
            self._budget.spend(1)
            if (number := pending.pop()) in seen:
                continue
            seen.add(number)
            following, test, ahead, negated = self._nodes[number]
            if number == 0 or isinstance(test, rx.Characters):
                options.append(number or True)
            elif ahead is not None:
                body, rest = (self._closure(node, previous, (*inside, number)) for node in (ahead, *following))
                options.append(_join("and", [_join("not", [body]) if negated else body, rest]))
            elif test is None or (previous is not None and _has(test.body, previous)) != test.negated:
                pending += following
        return _join("or", options)

    def _step(self, state: _State, code: int) -> _State:
        if isinstance(state, bool):
            return state
        if (state, code) not in self._steps:
            if isinstance(state, _Join):
                self._budget.spend(1 + len(state.operands) // 2)
                after = _join(state.operator, [self._step(operand, code) for operand in state.operands])
            else:
                [following], test, *_ = self._nodes[state]
                after = isinstance(test, rx.Characters) and _has(test, code) and self._closure(following, code, ())
            self._steps[state, code] = after
        return self._steps[state, code]

    def _alphabet(self) -> list[list[tuple[int, int]]]:
        """Groups the characters that no node tells apart."""
        distinct = {id(test): test for _, test, *_ in self._nodes if test}.values()
        tests = {test.body if isinstance(test, rx.LookBehind) else test for test in distinct}
        starts = sorted({0, *(at for test in tests for low, high in test.ranges for at in (low, high + 1))})
        self._budget.spend(len(starts) * len(tests) // 4)
        letters = defaultdict[tuple[bool, ...], list[tuple[int, int]]](list)
        for low, after in zip(starts, [*starts[1:], rx.LAST_CODE_POINT + 1], strict=True):
            if low < after:
                letters[tuple(_has(test, low) for test in tests)].append((low, after - 1))
        return list(letters.values())

    def _equivalents(self, table: list[list[int]], finals: list[bool]) -> list[int]:
        """Moore's algorithm. States that accept the same texts get the same number."""
        groups = list(map(int, finals))
        while True:
            self._budget.spend(len(table) * (10 + len(table[0])) // 40)
            numbers: dict[tuple[int, ...], int] = {}
            rows = ((group, *map(groups.__getitem__, row)) for group, row in zip(groups, table, strict=True))
            refined = [numbers.setdefault(row, len(numbers)) for row in rows]
            if refined == groups:
                return groups
            groups = refined

    def _eliminate(self, edges: dict[int, dict[int, str]]) -> str | None:
        """Removes the last state first, so that what follows a state is written once and not for each way to it."""
        for state in sorted(edges, reverse=True)[:-1]:
            onward = edges.pop(state)
            loop = f"(?:{onward.pop(state)})*" if state in onward else ""
            self._budget.spend(len(edges) // 20)
            for targets in edges.values():
                if (inward := targets.pop(state, None)) is not None:
                    for target, outward in onward.items():
                        way = inward + loop + outward
                        targets[target] = f"(?:{targets[target]}|{way})" if target in targets else way
                        self._budget.spend(1 + len(targets[target]) // 200)
                        if len(targets[target]) > _MAX_CHARACTERS:
                            raise rx.RegexError(_TOO_COMPLEX)
        return edges[-1].get(-2)


def _has(characters: rx.Characters, code: int) -> bool:
    after = bisect.bisect(characters.ranges, (code + 1,))
    return after > 0 and code <= characters.ranges[after - 1][1]


def _join(operator: str, operands: list[_State]) -> _State:
    if operator == "not":
        return not operands[0] if isinstance(operands[0], bool) else _Join(operator, frozenset(operands))
    decisive, flat = operator == "or", set[_State]()
    for operand in operands:
        flat |= operand.operands if isinstance(operand, _Join) and operand.operator == operator else {operand}
    flat.discard(not decisive)
    if decisive in flat:
        return decisive
    return _Join(operator, frozenset(flat)) if len(flat) > 1 else next(iter(flat), not decisive)


def _is_final(state: _State) -> bool:
    if not isinstance(state, _Join):
        return state is True
    results = map(_is_final, state.operands)
    return all(results) if state.operator == "and" else any(results) == (state.operator == "or")
