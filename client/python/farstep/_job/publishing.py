"""Makes the weights as they are now a version for readers."""

from .checkpoints import run_leader_task
from .session import Session


def publish(session: Session) -> None:
    """Collective."""
    session.check_whole()
    if session.schedule:
        session.schedule.end_pass()
    with session.handle.guard():
        session.synchronize(together=True)
        # A replica that is still pulling would get this rank's edits, and then repeat them.
        session.stage.barrier("publish the weights")
        session.weights.adopt_edits(session.registry.tensors)
        session.handle.drain()
    run_leader_task(session, session.handle.job.publish)
