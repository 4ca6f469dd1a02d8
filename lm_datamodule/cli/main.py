"""The command line. It imports a command, and so torch, only once the arguments are read."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from lm_datamodule.base.errors import ConfigError, DataError, ResumeError, printable, suggest
from lm_datamodule.base.garbage import rare_collections

_COMMANDS = {
    "train": "fit a small GPT, then print its validation loss and a sample",
    "prepare": "encode the data into the cache",
    "inspect": "show the sizes of the data and some rows as the model gets them",
    "trace": "show the rows of one training step and the files they came from",
    "export": "write the encoded data as token shards",
    "cache": "list or remove cache entries",
}
_EXAMPLES = """\
overrides:
  data=GROUP              text, chars, shards, qa, chat, pairs, tokenized or mix (default: a built-in demo corpus)
  data.source.KEY=VALUE   an option of the source, such as path
  data.KEY=VALUE          an option of LMDataModule, such as seq_len or tokenizer
  trainer.KEY=VALUE       for train: an argument of Lightning's Trainer
  model.KEY=VALUE         for train: width, layers, heads or learning_rate
  ckpt_path=FILE          for train: a checkpoint to resume

examples:
  lm-datamodule train
  lm-datamodule train data=qa data.source.path=train.jsonl data.seq_len=256 trainer.max_steps=200
  lm-datamodule inspect data=text data.source.path=corpus/ --html report.html
  lm-datamodule trace --config run.yaml --checkpoint last.ckpt --step 1200

Quote a value that has spaces or punctuation twice: "data.source.template='Q: {question} A:'"
"""


def _whole_number(text: str) -> int:
    if not text.replace("_", "").isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"epilog": _EXAMPLES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("lm-datamodule", description="Feed language-model training, exactly.", **style)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    sub = {
        name: commands.add_parser(name, help=text, description=text, **({} if name == "cache" else style))
        for name, text in _COMMANDS.items()
    }
    for name in sub.keys() - {"cache"}:
        sub[name].add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="overrides, in Hydra's grammar")
        sub[name].add_argument("--config", metavar="FILE", help="your own YAML, in place of a built-in group")
    add = sub["prepare"].add_argument
    add("--ray", metavar="ADDRESS", help='encode on a running Ray cluster: "auto" or host:port')
    add = sub["inspect"].add_argument
    add("--rows", type=_whole_number, default=2, help="rows to show of each source (default: %(default)s)")
    add("--html", metavar="FILE", help="also write a self-contained page with plots")
    add = sub["trace"].add_argument
    add("--step", type=_whole_number, required=True, help="the optimizer step, from 0, as loggers number them")
    add("--checkpoint", metavar="FILE", help="any checkpoint from that step on (default: assume a new run)")
    for name in ("inspect", "trace"):
        add = sub[name].add_argument
        add("--ranks", type=_whole_number, default=1, help="devices to assume (default: %(default)s)")
        add("--color", choices=("auto", "always", "never"), default="auto")
    add = sub["export"].add_argument
    add("--out", metavar="FOLDER", required=True, help="where to write: a folder or a URL")
    add("--format", choices=("llmc", "lines"), default=argparse.SUPPRESS, help="llm.c shards, or one id per line")
    add("--shard-tokens", type=_whole_number, default=argparse.SUPPRESS, metavar="N", help="tokens in each file")
    add("--overwrite", action="store_true", help="replace an earlier export in the folder")
    add = sub["cache"].add_argument
    add("--cache-dir", metavar="FOLDER", help="default: $LM_DATAMODULE_CACHE, else the user's cache folder")
    add("--remove", nargs="+", default=[], metavar="KEY", help="remove the entries whose keys start like this")
    add("--clear", action="store_true", help="remove every entry")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    if argv and not argv[0].startswith("-") and argv[0] not in _COMMANDS:
        parser.error(f"there is no command {argv[0]!r}. {suggest(argv[0], _COMMANDS)}")
    arguments, rest = parser.parse_known_args(argv or ["--help"])  # overrides may stand on both sides of an option
    if rest and (arguments.command == "cache" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(word.partition('=')[0] for word in rest)}")
    arguments.overrides = getattr(arguments, "overrides", []) + rest
    module_name = arguments.command if arguments.command in ("train", "cache") else "data_commands"
    sys.path.append(os.getcwd())  # so that a transform can be imported from here, as it could under `python -m`
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_problem("warning", message)
            with rare_collections():
                module = importlib.import_module(f"lm_datamodule.cli.{module_name}")
            getattr(module, f"run_{arguments.command}")(arguments)
    except (ConfigError, DataError, ResumeError) as error:
        _print_problem("error", error)
        sys.exit(2)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_problem(kind: str, message: object) -> None:
    print(f"{kind}: {printable(str(message))}", file=sys.stderr)
