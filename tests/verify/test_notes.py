"""Signed notes, checkpoints, cosignatures and tlog-proofs. The examples are those of the specifications at c2sp.org."""

import base64
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PrivateKey

from tenure.verify.checkpoints import InclusionProof, Policy, TreeHead
from tenure.verify.errors import Refused
from tenure.verify.notes import SignedNote, VerifierKey
from tests.support.forging import b64, retyped

EXAMPLE_KEY = "example.com/foo+530d903a+AekyeRrm56hApGFkyQR4ZCbV54Id2LKaANYcrnKv3U2k"
EXAMPLE_NOTE = """This is an example message.

— example.com/foo Uw2QOkn8srV1yJGh2VYRlL1Tnagv1YEq6TfXppzi2ONncAlTgK7Ztg1ERYNZXsYjOBH3mFXmRKuwHjG1Yu72IneyaQM=
"""
ORIGIN, ROOT = "example.com/behind-the-sofa", "CsUYapGGPo4dkMgIAUqom/Xajj7h2fB2MPA3j2jxq2I="
HEAD, SECONDS = f"{ORIGIN}\n20852163\n{ROOT}\n", 1679315147
EXAMPLE_CHECKPOINT = (
    f"{HEAD}\n"
    f"— {ORIGIN} Az3grlgtzPICa5OS8npVmf1Myq/5IZniMp+ZJurmRDeOoRDe4URYN7u5/Zhcyv2q1gGzGku9nTo+zyWE+xeMcTOAYQ8=\n"
    "— witness.example.com/w1 "
    "jWbPPwAAAABkGFDLEZMHwSRaJNiIDoe9DYn/zXcrtPHeolMI5OWXEhZCB9dlrDJsX3b2oyin1nPZqhf5nNo0xUe+mbIUBkBIfZ+qnA==\n"
)
EXAMPLE_PROOF = f"""c2sp.org/tlog-proof@v1
extra YWdlLXYxLjIuMS1kYXJ3aW4tYXJtNjQudGFyLmd6kYXJ3aW4tYXJ
index 73894
gSKyXoYZUgZ6jduWYrkDOARinOMGJveXjgMkBTcdPlQ=
B95lDa8R83lS8n0eG+o0buTxRKQTYFi//1U8anccXmA=

{EXAMPLE_CHECKPOINT}"""


class Signer:
    """Signs `HEAD` as the specifications say, with none of the code under test."""

    def __init__(self, name, kind, private=None):
        self.name, self.kind = name, kind
        self.private = private or (MLDSA44PrivateKey if kind == 6 else Ed25519PrivateKey).generate()
        material = bytes([kind]) + self.private.public_key().public_bytes_raw()
        self.id = sha256(name.encode() + b"\n" + material).digest()[:4]
        self.key = VerifierKey.parse(f"{name}+{self.id.hex()}+{b64(material)}")

    def line(self, seconds=SECONDS, text=HEAD):
        time = b"" if self.kind == 1 else seconds.to_bytes(8, "big")
        names = bytes([len(self.name)]) + self.name.encode() + time + bytes([len(ORIGIN)]) + ORIGIN.encode()
        messages = {
            1: text.encode(),
            4: f"cosignature/v1\ntime {seconds}\n{text}".encode(),
            6: b"subtree/v1\n\0" + names + bytes(8) + (20852163).to_bytes(8, "big") + base64.b64decode(ROOT),
        }
        return f"— {self.name} {b64(self.id + time + self.private.sign(messages[self.kind]))}\n"


LOG, CLASSIC, QUANTUM = Signer(ORIGIN, 1), Signer("one.example", 4), Signer("two.example", 6)
SIGNED = f"{HEAD}\n{LOG.line()}"


def policy(*witnesses, quorum=None):
    return Policy(LOG.key, frozenset(each.key for each in witnesses), len(witnesses) if quorum is None else quorum)


def is_refused(check, *arguments):
    try:
        check(*arguments)
    except Refused:
        return True
    return False


def test_the_example_note_verifies():
    key, note = VerifierKey.parse(EXAMPLE_KEY), SignedNote.parse(EXAMPLE_NOTE)
    assert (note.text, note.signed_at(key)) == ("This is an example message.\n", 0)
    assert (str(key), str(note)) == (EXAMPLE_KEY, EXAMPLE_NOTE)


def test_the_example_note_does_not_verify_with_any_character_wrong():
    key = VerifierKey.parse(EXAMPLE_KEY)

    def check(text):
        if SignedNote.parse(text).signed_at(key) is None:
            raise Refused("It is unsigned.")

    assert [text for text in retyped(EXAMPLE_NOTE) if not is_refused(check, text)] == []


def test_a_verifier_key_with_any_character_wrong_is_refused():
    wrong = [*retyped(EXAMPLE_KEY), "", "\udcff" + EXAMPLE_KEY, "a+00000000+====", f"a+00000000+{b64(bytes(33))}"]
    assert [text for text in wrong if not is_refused(VerifierKey.parse, text)] == []


def test_a_notes_text_ends_at_its_last_empty_line():
    text = "First,\n\nand then.\n"
    assert SignedNote.parse(f"{text}\n{LOG.line(text=text)}").signed_at(LOG.key) == 0


@pytest.mark.parametrize("character", ["\0", "\t", "\r", "\x1f", "\ud800"], ids=ascii)
def test_a_note_has_no_control_characters(character):
    assert is_refused(SignedNote.parse, character + EXAMPLE_NOTE)


def test_the_example_checkpoint_and_proof_are_read_and_written_as_they_stand():
    proof = InclusionProof.parse(EXAMPLE_PROOF)
    note = SignedNote.parse(proof.checkpoint)
    assert (proof.extra[:10], proof.leaf_index, len(proof.path)) == (b"age-v1.2.1", 73894, 2)
    assert TreeHead.parse(note.text) == (ORIGIN, 20852163, base64.b64decode(ROOT))
    assert int.from_bytes(note.signatures[1].signature[:8]) == SECONDS
    assert (str(proof), str(note), str(TreeHead.parse(HEAD))) == (EXAMPLE_PROOF, EXAMPLE_CHECKPOINT, HEAD)
    assert str(proof._replace(extra=b"", path=[])) == f"c2sp.org/tlog-proof@v1\nindex 73894\n\n{EXAMPLE_CHECKPOINT}"


@pytest.mark.parametrize("size", ["020852163", "+1", "-1", "1e3", "1 ", "\u0661", "9" * 20, ""])
def test_a_size_has_one_spelling(size):
    assert is_refused(TreeHead.parse, HEAD.replace("20852163", size))
    assert is_refused(InclusionProof.parse, EXAMPLE_PROOF.replace("73894", size))


@pytest.mark.parametrize("witness", [CLASSIC, QUANTUM], ids=["Ed25519", "ML-DSA-44"])
def test_a_cosigned_checkpoint_verifies_and_not_with_any_character_wrong(witness):
    checkpoint = SIGNED + witness.line()
    assert policy(witness).open(checkpoint) == (TreeHead.parse(HEAD), {witness.key: SECONDS}, SECONDS)
    wrong = list(retyped(checkpoint))
    wrong = wrong[:1200] + wrong[1200:-30:31] + wrong[-30:]  # an ML-DSA signature has over 3,000 characters
    assert [text for text in wrong if not is_refused(policy(witness).open, text)] == []


@pytest.mark.parametrize("witness", [CLASSIC, QUANTUM], ids=["Ed25519", "ML-DSA-44"])
@pytest.mark.parametrize("seconds", [0, 2**63])
def test_a_cosignature_needs_a_real_time(witness, seconds):
    assert is_refused(policy(witness).open, SIGNED + witness.line(seconds))


def test_unknown_signatures_are_ignored_even_under_a_known_name():
    strangers = "".join(Signer(name, 4).line() for name in [ORIGIN, CLASSIC.name] * 7)
    assert policy(CLASSIC).open(SIGNED + strangers + CLASSIC.line()).witnesses == {CLASSIC.key: SECONDS}
    assert is_refused(policy(CLASSIC).open, SIGNED + strangers)


def test_a_quorum_counts_each_witness_once_and_takes_the_time_that_all_of_it_had_reached():
    checkpoint = SIGNED + CLASSIC.line(100) + CLASSIC.line(300)
    assert is_refused(policy(CLASSIC, QUANTUM).open, checkpoint)
    assert policy(CLASSIC, QUANTUM).open(checkpoint + QUANTUM.line(200)).seconds == 200
    assert policy(CLASSIC, QUANTUM, quorum=1).open(checkpoint + QUANTUM.line(200)).seconds == 300


def test_one_key_under_two_names_is_not_two_witnesses():
    assert is_refused(policy, CLASSIC, Signer("alias.example", 4, CLASSIC.private))


def test_witnesses_cannot_stand_in_for_the_log_nor_the_log_for_another_origin():
    assert is_refused(policy(CLASSIC).open, f"{HEAD}\n{CLASSIC.line()}")
    other = HEAD.replace(ORIGIN, "example.com/other")
    assert is_refused(policy().open, f"{other}\n{LOG.line(text=other)}")
