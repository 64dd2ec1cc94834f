"""Makes the weights as they are now a version for readers."""

from .checkpoints import run_leader_task
from .session import Session


def publish(session: Session) -> None:
    """Collective."""
    session.check_whole()
    if session.schedule:
        session.schedule.end_pass()
    with session.handle.guard():
        session.adopt_all_edits("publish the weights")
    run_leader_task(session, session.handle.job.publish)
