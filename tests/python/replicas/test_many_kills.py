"""SIGKILLs at random moments under a trainer that keeps stepping. $FARSTEP_KILLS says how many."""

import os
import random
import signal
import time

import torch
from replicated import Run, is_redundant_on

from ranks.launch import context
from servers import wait_until

KILLS = int(os.environ.get("FARSTEP_KILLS", "6"))


def train(servers, folder, options, acknowledged):
    """Until it is killed."""
    torch.set_num_threads(1)
    run = Run(servers, resume="auto", checkpoint=folder, **options)
    assert run.steps >= acknowledged.value, "a committed step was lost"
    assert run.optimizer.restored_from is None
    while True:
        run.train()
        acknowledged.value = run.steps


class Trainer:
    def __init__(self, servers, folder, generator):
        self._arguments, self._generator = (servers, folder), generator
        self.acknowledged = context.Value("q", 0, lock=False)
        self.start()

    def start(self):
        options = {
            "overlap": self._generator.choice([False, True]),
            "transport": self._generator.choice(["grpc", "shm"]),
        }
        arguments = (*self._arguments, options, self.acknowledged)
        self.process = context.Process(target=train, args=arguments, daemon=True)
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()

    def wait_until(self, condition, what):
        wait_until(lambda: not self.process.is_alive() or condition(), what)
        assert self.process.is_alive(), f"the trainer failed before {what}"

    def await_steps(self):
        # One may have been over already, and only not yet reported.
        goal = self.acknowledged.value + 2
        self.wait_until(lambda: self.acknowledged.value >= goal, "it has taken more steps")


def test_no_kill_loses_a_step_or_changes_a_bit(cluster, start_run, tmp_path, seed):
    generator, servers, with_trainer = random.Random(seed), cluster.start(3), []
    trainer = Trainer(servers, tmp_path, generator)
    try:
        trainer.await_steps()
        for kill in range(KILLS):
            with_trainer.append(kill == 2 or generator.random() < 0.15)
            time.sleep(generator.uniform(0, 0.05))
            victim, at_once = generator.randrange(len(servers)), generator.random() < 0.5
            cluster[victim].process.kill()
            if with_trainer[-1]:
                # Also while it is giving up on the server.
                time.sleep(generator.choice([0, generator.uniform(0, 0.7)]))
                trainer.kill()
                assert trainer.process.exitcode == -signal.SIGKILL
            cluster[victim].kill()
            if at_once:
                cluster.restart(victim)
            if with_trainer[-1]:
                trainer.start()
            trainer.await_steps()
            if not at_once:
                cluster.restart(victim)
            trainer.wait_until(lambda: is_redundant_on(servers), "redundancy is back")
    finally:
        trainer.kill()
        print(
            f"seed {seed}: {len(with_trainer)} servers and {sum(with_trainer)} trainers were "
            f"killed in {trainer.acknowledged.value} steps"
        )

    heir = start_run(servers, resume=True, checkpoint=tmp_path)
    assert heir.steps >= trainer.acknowledged.value > 2 * KILLS
    assert heir.optimizer.restored_from is None
    heir.assert_undisturbed()
