import argparse
import importlib
import os
import platform
from pathlib import Path

SECTIONS = (
    "windows",
    "workers",
    "encoding",
    "transforms",
    "chats",
    "examples",
    "plans",
    "balance",
    "trainer",
    "latency",
    "scale",
    "extremes",
    "remote",
    "streaming",
)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description="Print medians, spread and ratios.")
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (the default), or gpu and epoch, which want a GPU"
    )
    parser.add_argument("--prose", type=Path, help='80 MB or more of varied text, as JSONL with a "text" column')
    parser.add_argument("--qa", type=Path, help='JSONL with "question" and "answer" (default: cut from the prose)')
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / ".data", help="for about 12 GB of data")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(
        LM_DATAMODULE_CACHE=str(folder / "cache"),
        LITDATA_DISABLE_VERSION_CHECK="1",
        DATA_OPTIMIZER_CACHE_FOLDER=str(folder / "litdata-chunks"),
        DATA_OPTIMIZER_DATA_CACHE_FOLDER=str(folder / "litdata-data"),
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    from benchmarks.corpora import Corpora

    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"Medians of {arguments.runs} runs, taken in turn. ± is half the range; x is speed over the 1.00x line.")
    corpora = Corpora(folder, arguments.prose, arguments.qa)
    for section in arguments.sections or SECTIONS:
        importlib.import_module(f"benchmarks.{section}").run(corpora, arguments.runs)


if __name__ == "__main__":
    main()
