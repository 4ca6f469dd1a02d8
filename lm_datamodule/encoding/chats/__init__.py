"""From rows of messages to examples, on any chat template."""
