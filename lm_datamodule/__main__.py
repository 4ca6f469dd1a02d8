"""`python -m lm_datamodule`."""

from lm_datamodule.cli.main import main

if __name__ == "__main__":
    main()
