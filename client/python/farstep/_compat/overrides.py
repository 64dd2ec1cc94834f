"""The private methods that Farstep's subclasses override, and that therefore cannot move here.

By base class, each with the parameters that it has there. tools/check_private_names.py reads this
table as a literal, and lets a subclass define these methods and call them through `super()`.
"""

OVERRIDES = {
    "transformers:Trainer": {
        "_build_accelerator_args": "self, **kwargs",
        "_clip_grad_norm": "self, model",
        "_finalize_training": "self, trial, num_train_samples, start_time",
        "_get_grad_norm": "self, model, grad_norm=None",
        "_load_callback_state": "self",
        "_load_from_checkpoint": "self, resume_from_checkpoint, model=None",
        "_load_optimizer_and_scheduler": "self, checkpoint",
        "_move_model_to_device": "self, model, device",
        "_run_epoch": (
            "self, model, epoch, train_dataloader, steps_in_epoch, num_update_steps_per_epoch, "
            "trial, ignore_keys_for_eval, start_time, resume_from_checkpoint, epochs_trained, "
            "steps_trained_in_current_epoch"
        ),
        "_save": "self, output_dir=None, state_dict=None",
        "_save_checkpoint": "self, model, trial",
        "_save_optimizer_and_scheduler": "self, output_dir",
    },
    "lightning.pytorch.strategies:DDPStrategy": {"_configure_launcher": "self"},
}
