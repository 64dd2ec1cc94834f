"""What the integrations with training frameworks share. Nothing here imports one unasked."""
