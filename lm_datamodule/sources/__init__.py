"""The dataclasses that users configure. Each opens into rows."""
