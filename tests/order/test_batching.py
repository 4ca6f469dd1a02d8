import random

from lm_datamodule.order.batching import Batching, Cursor


def test_jumping_ahead_equals_walking_batch_by_batch():
    rng = random.Random(0)
    for _ in range(200):
        size, rows, accumulate = rng.randint(1, 4), rng.randint(8, 40), rng.randint(1, 4)
        limit = rng.randint(1, rows // size)
        offset = rng.randrange(accumulate)
        batching = Batching(size, 1, 5, limit, accumulate, step_offset=offset)
        index = step = epoch = 0
        for batches in range(60):
            cursor = Cursor(step, batches, epoch, index, epoch, index * size, batches * size, batches * size * 5)
            assert batching.advance(Cursor(), batches) == cursor
            assert batching.advance(cursor, 7) == batching.advance(Cursor(), batches + 7)
            assert batching.batches_until(Cursor(), step) == batches - min(index, (index + offset) % accumulate)
            index += 1
            step += (index + offset) % accumulate == 0 or index == limit
            epoch, index = (epoch + 1, 0) if index == limit else (epoch, index)
