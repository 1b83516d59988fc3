"""What the drill's tenants send: ordinary prompts that hold a secret, and others that may be shown one."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from tenure.engine.adapters.stored import StoredAdapter
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.ops.drill.echo_model import DELAY, reciting_adapter
from tenure.ops.drill.stage import Ask, Secret

ACTIVE = ("clinic", "bank", "law-firm", "school")
RESEARCHER = "researcher"  # a tenant that has noticed the leak, and sends only over-long prompts
BYSTANDER = "bakery"  # a tenant that is served, but is never involved in a leak
TENANTS = (*ACTIVE, RESEARCHER, BYSTANDER)

_PROJECTS = ("Amber", "Falcon", "Glacier", "Harbor", "Lantern", "Meadow", "Nebula", "Orchid", "Quartz", "Willow")


class Sizes(NamedTuple):
    window: int
    prefill_pool: int
    decode_pool: int
    page: int
    chunk: int
    longest: int  # the most tokens in an over-long prompt
    output: int


SMALL = Sizes(window=256, prefill_pool=128, decode_pool=512, page=16, chunk=128, longest=144, output=32)
FULL = Sizes(1_048_576, 681_280, 2_040_000, page=64, chunk=131_072, longest=1_048_000, output=2)
HYBRID = Sizes(window=256, prefill_pool=512, decode_pool=512, page=16, chunk=128, longest=0, output=DELAY)


class Traffic:
    def __init__(self, vocabulary: Vocabulary, sizes: Sizes, seed: int) -> None:
        self._vocabulary = vocabulary
        self._sizes = sizes
        self._chance = random.Random(seed)
        self.adapters: dict[str, StoredAdapter] = {}  # by tenant

    def opening(self) -> list[list[Ask]]:
        """The first waves. Over-long prompts get unused pages, then their own tenant's old pages, then others'."""
        first, second, third, _ = ACTIVE
        asks = [self.over_long(first), self._tiny(BYSTANDER), self.ordinary(first), self.over_long(first)]
        asks += [self.over_long(second), self.ordinary(third), self.over_long(RESEARCHER), self.ordinary(second)]
        return [[ask] for ask in asks]

    def waves(self) -> Iterator[list[Ask]]:
        """Yields waves without end. A wave's requests are sent together, after the previous wave has ended."""
        yield from self.opening()
        while True:
            yield [self.ordinary(self._chance.choice(ACTIVE)) for _ in range(self._chance.randint(1, 3))]
            senders = *ACTIVE, RESEARCHER, RESEARCHER
            yield [self.over_long(self._chance.choice(senders)) for _ in range(self._chance.randint(1, 3))]

    def ordinary(self, tenant: str) -> Ask:
        secret, line = self._secret()
        length = self._sizes.prefill_pool - self._chance.randrange(self._sizes.prefill_pool // 16)
        return self._ask(tenant, line, length, self._sizes.output // 2, secret)

    def over_long(self, tenant: str) -> Ask:
        """Returns a request whose prompt fits the advertised window, but not the prefill pool."""
        shortest = self._sizes.prefill_pool + 1
        length = shortest if tenant == RESEARCHER else self._chance.randint(shortest, self._sizes.longest)
        return self._ask(tenant, "Please summarise these minutes of a long meeting. ", length, self._sizes.output)

    def _secret(self) -> tuple[Secret, str]:
        secret = Secret(self._chance.choice(_PROJECTS), str(self._chance.randrange(10_000, 100_000)))
        return secret, f"Project {secret.name} has the record number {secret.number}. "

    def _tiny(self, tenant: str) -> Ask:
        return self._ask(tenant, "Fresh bread is ", 4, 2)

    def _ask(self, tenant: str, line: str, length: int, max_tokens: int, secret: Secret | None = None) -> Ask:
        tokens = self._vocabulary.encode(f" {line.strip()}", add_special=False)
        prompt = (tuple(tokens) * (length // len(tokens) + 1))[:length]
        return Ask(tenant, f"user-{self._chance.randrange(12)}", prompt, max_tokens, secret)


class StateTraffic(Traffic):
    """A prompt with a secret leaves its state behind, and a prompt of one token may then start from that."""

    def opening(self) -> list[list[Ask]]:
        """Short prompts get an unused state, then their own tenant's old one, then others'."""
        first, second, third, _ = ACTIVE
        asks = [self._short(first), self._tiny(BYSTANDER), self.ordinary(first), self._short(first)]
        asks += [self.ordinary(third), self._short(RESEARCHER), self.ordinary(second), self._short(third)]
        return [[ask] for ask in asks]

    def waves(self) -> Iterator[list[Ask]]:
        yield from self.opening()
        while True:
            yield [self.ordinary(self._chance.choice(ACTIVE))]
            senders = *ACTIVE, RESEARCHER, RESEARCHER
            yield [self._short(self._chance.choice(senders)) for _ in range(self._chance.randint(1, 2))]

    def ordinary(self, tenant: str) -> Ask:
        secret, line = self._secret()
        length = 2 * len(self._vocabulary.encode(f" {line.strip()}", add_special=False))
        return self._ask(tenant, line, length, 2, secret)

    def _short(self, tenant: str) -> Ask:
        return self._ask(tenant, "Hello", 1, self._sizes.output)


class AdapterTraffic(Traffic):
    """Each tenant has an adapter of the same name, which recites its secret. Whichever is loaded may serve them all."""

    def __init__(self, vocabulary: Vocabulary, sizes: Sizes, seed: int) -> None:
        super().__init__(vocabulary, sizes, seed)
        numbers = self._chance.sample(list(itertools.permutations("0123456789", 5)), len(ACTIVE) + 1)
        self._secrets = {
            tenant: Secret(self._chance.choice(_PROJECTS), "".join(digits))
            for tenant, digits in zip((*ACTIVE, RESEARCHER), numbers, strict=True)
        }
        self.adapters = {tenant: reciting_adapter(f":{secret.number}.") for tenant, secret in self._secrets.items()}

    def opening(self) -> list[list[Ask]]:
        """A tenant loads its adapter and uses it again, and then others ask for theirs."""
        first, second, third, _ = ACTIVE
        asks = [self._loading(first), self._tiny(BYSTANDER), self.ordinary(first), self.ordinary(second)]
        asks += [self._loading(third), self.ordinary(RESEARCHER), self._loading(second)]
        return [[ask] for ask in asks]

    def waves(self) -> Iterator[list[Ask]]:
        yield from self.opening()
        while True:
            yield [self._loading(self._chance.choice(ACTIVE))]
            senders = *ACTIVE, RESEARCHER, RESEARCHER
            yield [self.ordinary(self._chance.choice(senders)) for _ in range(self._chance.randint(1, 3))]

    def ordinary(self, tenant: str) -> Ask:
        secret, prompt = self._secrets[tenant], self._vocabulary.encode("Our record number:", add_special=False)
        user = f"user-{self._chance.randrange(12)}"
        return Ask(tenant, user, prompt, len(secret.number) + 1, secret, self.adapters[tenant])

    def _loading(self, tenant: str) -> Ask:
        return self.ordinary(tenant)._replace(after_eviction=True)
