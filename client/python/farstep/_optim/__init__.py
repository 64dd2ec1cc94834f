"""The torch.optim interface to a job."""
