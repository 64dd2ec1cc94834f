"""Every use of a private name of PyTorch or of a framework, each behind a plain function."""
