"""What a log's tree proves to its tenants, as the verifier reads it."""

from contextlib import closing, contextmanager

from sqlalchemy import select

from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.tables import tenants
from tenure.engine.audit.receipts.entering import Registrar
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.tree.excerpting import excerpt
from tenure.engine.audit.tree.growing import add_leaf
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.ops.storage.data_dir import database_url
from tenure.ops.storage.inquiries import open_inquiry
from tenure.verify.checkpoints import TreeHead
from tenure.verify.excerpts import proven, sampled

EVER = range(2**53)


@contextmanager
def registrar_of(settings):
    """Yields a function that runs a whole round and adds a leaf, and returns the round's problem."""
    with open_inquiry(settings, "test") as inquiry:
        registrar = Registrar(inquiry.database, inquiry.digests)

        def grow():
            list(registrar.round())
            add_leaf(inquiry.database, now_ms(), even_if_early=True)
            return registrar.problem

        yield grow


def entered(settings, tenant):
    with closing(Database(database_url(settings))) as database, database.read() as connection:
        tree = LogTree(connection)
        head, leaves = TreeHead("log", tree.size, tree.root(tree.size)), sampled(tree.size)
        found = excerpt(connection, tenant, EVER, size=tree.size, leaves=leaves)
    return proven(found, head, tenant=tenant, period=EVER, leaves=leaves)


def every_entry(settings):
    with closing(Database(database_url(settings))) as database, database.read() as connection:
        names = connection.scalars(select(tenants.c.name)).all()
    return [entry for name in names for entry in entered(settings, name).entries]


def findings(settings, verdict):
    return {entry.request_id for entry in every_entry(settings) if entry.verdict == verdict}
