"""The data that the benchmarks share. Each piece is made once, and kept in the folder."""

import gzip
import json
import random
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet

TOKENS, PARQUET_FILES = 100_000_000, 8
_PACKAGES = ("linux-doc-6.1", "python3.11-doc", "dict-gcide")


class Corpora:
    def __init__(self, folder, prose, qa):
        self.folder, self._prose, self._qa = folder, prose, qa

    def made(self, name, make):
        """`make(path)` runs unless it has finished before."""
        path, done = self.folder / name, self.folder / f".{name}.done"
        if not done.exists():
            shutil.rmtree(path, ignore_errors=True)
            make(path)
            done.touch()
        return path

    def warm(self, *paths):
        """Read these files and folders, and our cache, into the page cache."""
        for root in (*paths, self.folder / "cache" / "entries"):
            for path in [root] if root.is_file() else root.rglob("*.*"):
                with open(path, "rb") as file:
                    while file.read(1 << 24):
                        pass

    def shards(self, count, tokens=TOKENS):
        """Headerless uint16 files of random ids. Id 0 ends a document about every 700 tokens."""

        def make(path):
            path.mkdir()
            rng = np.random.default_rng(0)
            for number in range(count):
                ids = rng.integers(1, 50257, tokens // count, np.uint16)
                ids[rng.integers(0, len(ids), len(ids) // 700)] = 0
                ids.tofile(path / f"{number:04}.bin")

        return self.made(f"shards-{count}-{tokens}", make)

    def prose(self):
        return self._prose.absolute() if self._prose else self.made("prose.jsonl", self._debian_prose)

    def documents(self):
        with open(self.prose(), "rb") as file:
            return [json.loads(line)["text"] for line in file]

    def parquet(self):
        """The prose in a folder of files."""

        def make(folder):
            folder.mkdir()
            documents = self.documents()
            for number in range(PARQUET_FILES):
                write_parquet(documents[number::PARQUET_FILES], folder / f"{number}.parquet")

        return self.made("parquet", make)

    def indexed_parquet(self):
        """With the index that litdata needs."""
        from litdata.streaming.writer import index_parquet_dataset

        return self.made(
            "parquet-indexed", lambda path: index_parquet_dataset(str(shutil.copytree(self.parquet(), path)))
        )

    def rows(self, name, rows):
        return self.made(name, lambda path: write_rows(path, rows()))

    def cut_pairs(self):
        """About as long as grade-school maths problems and their solutions."""
        rng, text = random.Random(0), " ".join(" ".join(self.documents()).split())
        for at in range(0, len(text) - 2000, 600):
            middle = at + int(rng.lognormvariate(5.3, 0.35))
            yield {"question": text[at:middle], "answer": text[middle : middle + int(rng.lognormvariate(5.6, 0.4))]}

    def qa(self):
        """A small set, such as GSM8K's test split."""
        return self._qa.absolute() if self._qa else self.rows("qa.jsonl", lambda: list(self.cut_pairs())[:1319])

    def many_pairs(self):
        return self.rows("pairs.jsonl", self.cut_pairs)

    def _debian_prose(self, path):
        if not shutil.which("apt-get"):
            raise SystemExit("Give --prose FILE. The default is built from Debian's documentation packages.")
        root = self.folder / "debian"
        root.mkdir(exist_ok=True)
        subprocess.run(["apt-get", "download", *_PACKAGES], cwd=root, check=True)
        for package in root.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, root], check=True)
        files = sorted(file for pattern in ("*.rst.gz", "*.txt.gz", "*.yaml.gz") for file in root.rglob(pattern))
        documents = [gzip.decompress(file.read_bytes()) for file in files]
        documents += [file.read_bytes() for file in sorted(root.glob("usr/share/doc/python3.11/**/*.rst.txt"))]
        entries = gzip.decompress(next(root.rglob("gcide.dict.dz")).read_bytes()).split(b"\n\n")
        documents += [b"\n\n".join(entries[at : at + 25]) for at in range(0, len(entries), 25)]
        random.Random(0).shuffle(documents)
        write_rows(
            path, ({"text": text.decode(errors="ignore").replace("\r", "")} for text in documents if text.strip())
        )


def write_rows(path, rows):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_parquet(documents, path):
    """With a column that is not read, in row groups of the size that the Hub's large corpora have."""
    table = pa.table({"text": documents, "opening": [text[:400] for text in documents]})
    pyarrow.parquet.write_table(table, path, row_group_size=500)
