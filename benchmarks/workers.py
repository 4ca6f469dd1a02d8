from benchmarks import windows


def run(corpora, runs):
    windows.run(corpora, runs, workers=2)
