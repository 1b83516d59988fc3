"""An operator's life, in any order that a seed gives, with the truth kept beside it."""

import itertools
import random
from dataclasses import dataclass, field

import pytest

from tenure.engine.audit.errors import EvidenceLost, NotTheOriginal
from tenure.engine.audit.times.clock import iso, now_ms

NAMES = "clinic", "bank", "bakery"
LAYOUTS = [(), ("checkpoints", "archive"), ("archive",), ("checkpoints",)]
UNDOABLE = "leak", "erase", "rotate", "hold_or_release", "revoke", "suspend_or_resume", "disable_or_enable"


@dataclass
class Truth:
    """What really happened, in every history, and what the operator has restricted and not given its word on since."""

    incidents: list = field(default_factory=list)
    revoked: dict = field(default_factory=dict)  # each key, by its id
    stopped: dict = field(default_factory=dict)  # "suspended" or "erased", by a tenant's name and time of creation
    holds: set = field(default_factory=set)
    retired: set = field(default_factory=set)
    is_disabled: bool = False


class Life:
    def __init__(self, tenure, chance):
        self.tenure, self.chance, self.truth, self.story = tenure, chance, Truth(), []
        self.keys = {key["key_id"]: key["api_key"] for key in tenure.keys.values()}
        self.copies, self.model_names, self.numbers = [], [], itertools.count()
        self.is_accepted, self.files_survive, self.began = True, True, now_ms()
        self.leaks_found, self.held_files = 0, set()

    def step(self):
        """A restore is likelier the more it would undo, and what it could undo is likelier once there is a copy."""
        running, accepted = bool(self.tenure.server), self.is_accepted
        since_restore = itertools.takewhile("restore".__ne__, reversed(self.story))
        at_stake, undoable = sum(step in UNDOABLE for step in since_restore), 2 * bool(self.copies and accepted)
        weights = {
            self.serve: 20 * (not running),
            self.send: 3 * running,
            self.leak: 10 * running,
            self.tenure.stop: 3 * running,
            self.tenure.crash: 2 * running,
            self.copy: 2 if self.copies else 30,
            self.back_up: (2 if self.copies else 30) * accepted,
            self.restore: (1 + at_stake**2) * bool(self.copies),
            self.accept: 30 * (not accepted),
            self.rename: 2 * (not running),
            self.erase: 2,
            self.reuse_a_name: 2,
            self.rotate: 1,
            self.archive: 3,
            self.expire: 2,
            self.hold_or_release: 2,
            self.rebuild: 2,
            self.revoke: 2,
            self.suspend_or_resume: 1,
            self.disable_or_enable: 1 + 3 * self.truth.is_disabled,
        }
        chances = [weight + undoable * (weight and step.__name__ in UNDOABLE) for step, weight in weights.items()]
        [step] = self.chance.choices(list(weights), chances)
        self.story.append(step.__name__)
        step()

    def tenants(self):
        return {(each["tenant"], each["created_at"]): each for each in self.tenure.json("tenants", "list")["tenants"]}

    def served_tenants(self):
        return [name for (name, _), each in self.tenants().items() if not each["suspended_at"]]

    def signing_key(self):
        file = self.tenure.folder / "secrets" / "signing.key"
        return file.read_bytes() if file.exists() else None

    def outside_files(self):
        places = filter(None, (self.tenure.checkpoint_dir, self.tenure.archive_dir))
        return {file: file.read_bytes() for place in places for file in place.rglob("*") if file.is_file()}

    def archive_files(self):
        return {file.name for file in (self.tenure.archive_dir or self.tenure.folder / "archive").glob("*.zip")}

    def serve(self):
        options = {"leaky": self.chance.random() < 0.6, "name": self.chance.choice(["chat", "assistant"])}
        if not self.is_accepted:
            with pytest.raises(NotTheOriginal, match="accept-restore"):
                self.tenure.start(**options)
            return
        try:
            self.tenure.start(**options)
        except EvidenceLost:  # only a copy from an abandoned history may find that its checkpoints were set aside
            assert any(self.tenure.checkpoint_dir.glob("orphaned/*"))
            self.tenure("audit", "accept-loss", "checkpoints", "--reason", "set aside")
            self.tenure.start(**options)
        self.model_names.append(options["name"])

    def send(self, over_long=False):
        server = self.tenure.server
        server.call(server.service.controls.reloaded())
        if not server.service.intake.refusal() and (tenants := self.served_tenants()):
            incident = server.send(self.chance.choice(tenants), over_long=over_long)
            self.truth.incidents += [incident] if incident else []

    def leak(self):
        self.send(), self.send(over_long=True)

    def copy(self):
        self.copies.append(self.tenure.copy())

    def back_up(self):
        self.copies.append(self.tenure.back_up())

    def restore(self):
        how, copy = self.chance.choice(["replace", "overwrite", "beside"]), self.chance.choice(self.copies)
        if how == "overwrite" and self.tenure.database_url and not copy.database_url:
            how = "replace"  # `database move` refuses a backup that lies among later checkpoints
        self.story.append(how)
        self.tenure.restore(copy, how)
        self.is_accepted = not self.tenure.json("audit", "accept-restore")["is_copy"]
        # Restrictions are kept beside the checkpoints, and an unaccepted copy keeps its own nowhere else.
        self.files_survive = bool(self.tenure.checkpoint_dir) and self.files_survive
        self.leaks_found, self.held_files, self.before = 0, set(), self.outside_files()
        if self.is_accepted:  # the files were put back just as they were, so nothing can have been lost
            self.check()

    def accept(self):
        live = self.tenure.json("audit", "accept-restore")["live"]
        assert self.outside_files() == self.before
        assert self.tenure.accept()["accepted"]
        if not self.files_survive:
            self.agree_to(live)
        self.is_accepted = self.files_survive = True

    def agree_to(self, live):
        """Where no file survived, what the operator was shown as live has its word. Nothing else is excused."""
        truth = self.truth
        for key in live["keys"]:
            truth.revoked.pop(key["key_id"], None)
        # A tenant that was erased since may come back suspended. It is then not live, and so it is not listed.
        truth.stopped = {
            tenant: "suspended" if tenant in self.tenants() else how
            for tenant, how in truth.stopped.items()
            if tenant[0] not in live["tenants"]
        }
        truth.holds &= set(live["holds"])
        truth.retired -= {self.signing_key()} if live["signing_key"] else set()
        truth.is_disabled &= not live["models"]

    def rename(self):
        self.tenure.rename()

    def removal(self, *words):
        """Runs a command that only the original may run. Returns whether it did all that it was asked."""
        result = self.tenure(*words, status=None)
        if not self.is_accepted:
            assert (result.status, "accept-restore" in result.errors) == (1, True)
        return result.status == 0

    def erase(self):
        if tenants := list(self.tenants()):
            tenant = self.chance.choice(tenants)
            if self.removal("tenants", "erase", tenant[0]):
                assert not self.truth.holds
                self.truth.stopped[tenant] = "erased"
            else:
                assert not self.is_accepted or self.tenure.json("audit", "holds")["holds"]

    def reuse_a_name(self):
        for name in sorted(set(NAMES) - {name for name, _ in self.tenants()})[:1]:
            key = self.tenure.json("tenants", "create", name)
            self.keys[key["key_id"]] = key["api_key"]

    def rotate(self):
        old = self.signing_key()
        if self.removal("audit", "rotate-key") and old:
            self.truth.retired.add(old)

    def archive(self):
        self.removal("audit", "archive", "--before", "0s")

    def expire(self):
        self.removal("audit", "expire", "--before", "0s", "--yes")

    def restricting(self, *words):
        self.tenure(*words)
        self.files_survive &= self.is_accepted

    def hold_or_release(self):
        if holds := [hold["name"] for hold in self.tenure.json("audit", "holds")["holds"]]:
            self.tenure("audit", "release-hold", holds[0])
            self.truth.holds.discard(holds[0])
        elif self.is_accepted:
            self.restricting("audit", "hold", name := f"case {next(self.numbers)}")
            self.truth.holds.add(name)

    def rebuild(self):
        """It may have a mistyped archive, or trust only one of the keys."""
        keys = sorted((self.tenure.checkpoint_dir or self.tenure.folder / "checkpoints").glob("keys/*.pem"))
        options = [[], ["--archive-dir", self.tenure.root / "mistyped"], *(["--public-key", key] for key in keys[:2])]
        self.tenure("audit", "affected", "--rebuild", *self.chance.choice(options), status=None, flags=False)

    def revoke(self):
        if active := [key["key_id"] for key in self.tenure.json("keys", "list")["keys"] if key["status"] == "active"]:
            self.restricting("keys", "revoke", key_id := self.chance.choice(active))
            self.truth.revoked[key_id] = self.keys[key_id]

    def suspend_or_resume(self):
        if open_tenants := [tenant for tenant, each in self.tenants().items() if not each["closed_at"]]:
            tenant = self.chance.choice(open_tenants)
            if self.truth.stopped.get(tenant) == "suspended" and self.is_accepted:
                self.tenure("tenants", "resume", tenant[0])
                del self.truth.stopped[tenant]
            elif tenant not in self.truth.stopped and self.is_accepted:
                self.restricting("tenants", "suspend", tenant[0])
                self.truth.stopped[tenant] = "suspended"

    def disable_or_enable(self):
        if not self.is_accepted:
            return
        if self.truth.is_disabled:
            self.tenure("models", "enable")
            self.truth.is_disabled = False
        elif self.model_names:  # by any name that it has ever had, as far as this history knows
            self.truth.is_disabled = not self.tenure(
                "models", "disable", self.chance.choice(self.model_names), status=None
            ).status

    def check(self):
        self.check_answers()
        if self.is_accepted:
            self.check_restrictions()

    def check_answers(self):
        times = [self.began, *(incident.since for incident in self.truth.incidents)]
        period = self.chance.choice([[], ["--since", iso(self.chance.choice(times))]])
        names = sorted(name for name, _ in self.tenants())
        for name in self.chance.sample(names, min(1, len(names))):
            for since, through in self.tenure.cleared(name, *period)[1]:
                for incident in self.truth.incidents:
                    is_cleared = since <= iso(incident.since) and iso(incident.until) <= through
                    assert not (is_cleared and name in incident.tenants), (name, incident, since, through)
        found = self.tenure.json("audit", "affected", status=None)["affected_responses"]
        assert self.leaks_found <= found <= sum(incident.is_leak for incident in self.truth.incidents)
        self.leaks_found = found

    def check_restrictions(self):
        truth, tenants, server = self.truth, self.tenants(), self.tenure.server
        for tenant, how in truth.stopped.items():
            assert tenant not in tenants or (how == "suspended" and tenants[tenant]["suspended_at"]), (tenant, how)
        keys = self.tenure.json("keys", "list")["keys"]
        assert not {key["key_id"] for key in keys if key["status"] == "active"} & truth.revoked.keys()
        assert truth.holds <= {hold["name"] for hold in self.tenure.json("audit", "holds")["holds"]}
        assert self.signing_key() not in truth.retired
        if truth.holds:
            assert self.held_files <= self.archive_files()
        self.held_files = self.archive_files() if truth.holds else set()
        if server:
            server.call(server.service.controls.reloaded())
            assert not any(server.call(server.service.controls.find(key)) for key in truth.revoked.values())
            assert server.service.models.find().switch.reason or not truth.is_disabled


def live(deploy, database, seed, steps):
    life = Life(deploy(database, LAYOUTS[seed % len(LAYOUTS)]), random.Random(seed))
    try:
        for _ in range(steps):
            life.step()
            life.check()
    except BaseException as error:
        error.add_note(f"The life of seed {seed} was: {', '.join(life.story)}.")
        raise


@pytest.mark.parametrize(("database", "seed"), [("sqlite", 0), pytest.param("postgresql", 5, marks=pytest.mark.long)])
def test_no_life_clears_an_affected_tenant_loses_held_evidence_or_revives_what_was_revoked(deploy, database, seed):
    live(deploy, database, seed, steps=25)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 112))
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_nor_does_any_of_many_longer_lives(deploy, database, seed):
    live(deploy, database, seed, steps=60)


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.long)])
def test_a_plain_life_of_serving_crashing_and_renaming_gets_a_plain_all_clear(deploy, database):
    tenure = deploy(database)
    tenure.serve("clinic", "bank")
    tenure.start().send("clinic")
    tenure.crash()
    tenure.rename()
    tenure.serve("bank", name="assistant")
    tenure.back_up(), tenure("audit", "rotate-key"), tenure("audit", "archive", "--before", "0s")
    tenure.serve("clinic")
    for name in NAMES:
        report = tenure.json("audit", "report", name)
        assert (report["status"], report["cleared"]) == ("not_affected", [report["evidence"]["covers"]])
        assert (report["evidence"]["restores"], report["name_had_earlier_holder"]) == ([], False)
    assert tenure.json("audit", "accept-restore", "--yes") == {"accepted": False, "is_copy": False}
