"""Format 3: what witnesses last said of the log's tree, and the checkpoint that tenants are given."""

from alembic import op
from sqlalchemy import BigInteger, Column, Text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "tree_witnesses",
        Column("log_key", Text, primary_key=True),
        Column("witness", Text, primary_key=True),
        Column("size", BigInteger, nullable=False),
        Column("checkpoint", Text),
        Column("claimed_size", BigInteger),
    )
    op.create_table(
        "tree_published",
        Column("size", BigInteger, primary_key=True, autoincrement=False),
        Column("checkpoint", Text, nullable=False),
    )
