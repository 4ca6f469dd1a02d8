"""The DataModule, and what keeps it in step with a Trainer."""
