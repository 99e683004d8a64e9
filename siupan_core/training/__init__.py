"""Self-supervised training, for the bundled weights and for fine-tuning on a user's pairs."""
