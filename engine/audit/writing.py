"""Writing the log: its database, a process's own chain, and closing the chain of a process that has died."""

from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.store import read_head
from tenure.engine.audit.log.writer import LogWriter
from tenure.engine.audit.replay.recovery import DeadChain, fence_dead_chains
