"""What is particular to Hugging Face's Trainer."""

import os
import signal
import uuid
from dataclasses import replace

import pytest
import torch
import transformers
from loops import Plan, samples, spawn, tiny_gpt, train

import devices
import farstep
import farstep.transformers


def names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def is_killed_while_saving(plan):
    """The second checkpoint's save never ends, and the kill comes when the third waits for it."""
    save = farstep.Adam.save

    class Stalled:
        def done(self):
            return False

        def wait(self):
            os.kill(os.getpid(), signal.SIGKILL)

    def stall_the_second(self, folder, wait):
        return Stalled() if "checkpoint-4" in str(folder) else save(self, folder, wait)

    farstep.Adam.save = stall_the_second
    train(plan)


def resumes_from_the_whole_one(plan):
    assert names(plan.folder) == ["checkpoint-2", "checkpoint-4"]
    record = train(replace(plan, checkpoint=True))
    oracle = train(replace(plan, folder=plan.folder / "oracle"))
    assert record.losses == oracle.losses[4:]
    torch.testing.assert_close(record.state(), oracle.state(), rtol=0, atol=0)
    assert names(plan.folder) == ["checkpoint-8"]
    assert record.driver.args.save_total_limit == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_save_total_limit_waits_for_a_background_save(ranks, rank_servers, tmp_path):
    plan = Plan("trainer", tmp_path, save_every=2, arguments={"save_total_limit": 1})
    spawn(is_killed_while_saving, ranks, rank_servers, expect="died", plan=plan)
    spawn(resumes_from_the_whole_one, ranks, rank_servers, plan=plan)


def run(plan):
    train(plan)


def finishes_the_step(plan):
    record = train(plan)
    oracle = train(replace(plan, options={}, folder=plan.folder / "oracle"))

    def told(run):
        history = run.driver.state.log_history[:-1]
        return [(entry["step"], entry.get("loss"), entry.get("eval_loss")) for entry in history]

    # What was logged between the checkpoint and the step is all that is lost.
    assert told(record) == [entry for entry in told(oracle) if entry[0] != 3]
    assert names(plan.folder) == names(plan.folder / "oracle")
    assert record.driver.state.total_flos == oracle.driver.state.total_flos
    record.optimizer.close()
    again = train(plan)
    assert (again.rates, again.driver.state.global_step) == ([], 8)
    again.driver.farstep.close(delete=True)


def test_a_live_resume_logs_evaluates_and_saves_what_the_kill_cut_off(rank_servers, tmp_path):
    options = {"job": uuid.uuid4().hex, "resume": "auto", "background_saves": False}
    plan = Plan("trainer", tmp_path, save_every=2, options=options)
    spawn(run, 1, rank_servers, expect="died", plan=replace(plan, kill_at=4))
    spawn(finishes_the_step, 1, rank_servers, plan=plan)


def arguments(folder, **options):
    quiet = {
        "use_cpu": not devices.on_gpu(),
        "disable_tqdm": True,
        "report_to": "none",
        "max_steps": 4,
    }
    return transformers.TrainingArguments(folder, **quiet | options)


def evaluates_trains_twice_and_keeps_the_best(folder, fsdp):
    every = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "learning_rate": 0.02}
    settings = arguments(folder, **every, bf16=True, load_best_model_at_end=True, fsdp=fsdp)
    data = {"train_dataset": samples(), "eval_dataset": samples()}
    trainer = farstep.transformers.Trainer(tiny_gpt(), settings, **data)
    first = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric < first
    trainer.train()
    assert trainer.farstep.last_step.step == 8


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, True)])
def test_evaluation_first_a_second_training_and_the_best_model(ranks, fsdp, rank_servers, tmp_path):
    body = evaluates_trains_twice_and_keeps_the_best
    spawn(body, ranks, rank_servers, folder=tmp_path, fsdp=fsdp)


def starts_from_the_meta_device(folder):
    import pretrained

    saved = pretrained.save("llama", folder / "model")
    model = pretrained.on_meta(folder / "model", torch.float32)
    settings = arguments(folder, bf16=True, learning_rate=0)
    trainer = farstep.transformers.Trainer(
        model, settings, train_dataset=samples(), init_from=folder / "model"
    )
    trainer.train()
    for original, param in zip(saved.parameters(), model.parameters(), strict=True):
        assert param.dtype is torch.bfloat16
        assert torch.equal(trainer.farstep.read_state(param)["master"], original)


def test_a_model_on_the_meta_device_is_filled_from_files(rank_servers, tmp_path):
    spawn(starts_from_the_meta_device, 1, rank_servers, folder=tmp_path)


def refuses(folder, dead):
    def fails(error, message, settings=None, checkpoint=None, **options):
        model = tiny_gpt()
        settings = settings or arguments(folder, bf16=True)
        trainer = farstep.transformers.Trainer(model, settings, train_dataset=samples(), **options)
        with pytest.raises(error, match=message):
            trainer.train(checkpoint)
        torch.testing.assert_close(model.state_dict(), tiny_gpt().state_dict(), rtol=0, atol=0)

    fails(farstep.UnavailableError, dead, servers=dead, timeout=0.2)
    fails(farstep.UsageError, "has another formula", arguments(folder, optim="rmsprop"))
    fails(farstep.CheckpointError, "no whole checkpoint", checkpoint=True)
    fails(farstep.CheckpointError, "farstep checkpoint import", checkpoint=folder)
    with farstep.AdamW(tiny_gpt().parameters()) as plain:
        plain.step()
        fails(farstep.UsageError, "has been used already", optimizers=(plain, None))


def test_a_refusal_leaves_the_model_as_it_was(rank_servers, dead_address, tmp_path):
    spawn(refuses, 1, rank_servers, folder=tmp_path, dead=dead_address)


def outlives_its_job(plan):
    train(replace(plan, steps=5)).optimizer.close(delete=True)
    record = train(plan)
    assert [report.step for report in record.reports] == [6, 7, 8]
    record.optimizer.close(delete=True)
    again = train(plan)
    assert (again.rates, again.driver.state.global_step) == ([], 8)
    again.driver.farstep.close(delete=True)


def test_without_a_live_job_auto_resumes_from_a_checkpoint(rank_servers, tmp_path):
    options = {"job": uuid.uuid4().hex, "resume": "auto"}
    plan = Plan("trainer", tmp_path, save_every=2, options=options)
    spawn(outlives_its_job, 2, rank_servers, plan=plan)


def leaves_out_a_gradient(plan):
    with pytest.warns(farstep.FarstepWarning, match="'transformer.ln_f.bias' has a gradient"):
        train(plan)


def test_a_gradient_that_the_norm_lacks_is_named(rank_servers, tmp_path):
    plan = Plan("trainer", tmp_path, steps=1, left_out=("transformer.ln_f.bias",))
    spawn(leaves_out_a_gradient, 1, rank_servers, plan=plan)


def parses_and_copies(folder):
    parser = transformers.HfArgumentParser(farstep.transformers.TrainingArguments)
    flags = ["--output_dir", str(folder), "--use_cpu", "--deepspeed", "ds.json"]
    (parsed,) = parser.parse_args_into_dataclasses(flags)
    for each in (parsed, replace(parsed, max_steps=3)):
        assert (each.deepspeed, each.farstep_deepspeed) == (None, "ds.json")


def test_a_deepspeed_config_comes_through_the_parser_and_a_copy(rank_servers, tmp_path):
    spawn(parses_and_copies, 1, rank_servers, folder=tmp_path)
