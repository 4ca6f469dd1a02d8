"""Timing, and the printed tables."""

import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil


def compare(title, unit, contenders, runs, baseline=None):
    """Each contender returns one measurement. They take turns, so that a slow moment hits them all."""
    results = {name: [] for name in contenders}
    for _ in range(runs):
        for name, measure in contenders.items():
            results[name].append(measure())
    report(title, unit, results, baseline=baseline and baseline(results))


def report(title, unit, results, ratios=True, baseline=None):
    print(f"\n{title} ({unit})")
    last = statistics.median(results[baseline or list(results)[-1]])
    for name, values in results.items():
        median = statistics.median(values)
        spread = (max(values) - min(values)) / 2 / (median or 1)
        ratio = f"{median / last if unit.endswith('/s') else last / median:8.2f}x" if ratios else ""
        print(
            f"  {name:44} {median:12,.{0 if median > 200 else 1 if median > 10 else 3}f} ±{spread:4.0%} {ratio}",
            flush=True,
        )


def per_second(loader, each, seconds=0.7):
    """`each` for every batch, per second. The clock starts after a first batch, and runs on through epoch ends."""
    count, started = 0, None
    while True:
        for _ in loader:
            if started is None:
                started = time.perf_counter()
                continue
            count += 1
            if not count % 16 and (elapsed := time.perf_counter() - started) > seconds:
                return count * each / elapsed


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def fresh(function, *arguments):
    """In a new process: a tokenizer that has seen the text is twice as fast."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes(function, *arguments):
    """The most private memory that the call adds, and its seconds. Mapped files do not count."""

    def private():
        memory = psutil.Process().memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6

    samples, done = [private()], threading.Event()

    def watch():
        while not done.wait(0.005):
            samples.append(private())

    threading.Thread(target=watch, daemon=True).start()
    seconds = timed(function, *arguments)
    done.set()
    return max(private(), *samples) - samples[0], seconds
