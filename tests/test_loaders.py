"""A loader gives every sample once, in its data set's order, or a clear error."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from pytest_dnnfault.data.reading import read_samples

COUNT = 23
ALL = list(range(COUNT))
ODD = ALL[1::2]
# Each sample holds its own position.
INPUTS = np.arange(COUNT, dtype="f4")[:, None]
LABELS = np.arange(COUNT) % 3
SET = data.TensorDataset(torch.tensor(INPUTS), torch.tensor(LABELS))


def positions(source, labels=None):
    samples = read_samples(source, labels)
    found = samples.take(range(len(samples))).arrays[0][:, 0].astype(int)
    assert samples.labels.tolist() == LABELS[found].tolist()
    return found.tolist()


class Drawing(data.Sampler):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw())


class Backwards(data.SequentialSampler):
    def __iter__(self):
        return iter(ODD[::-1])


class Doubling(DataLoader):
    def __iter__(self):
        return ([2 * inputs, labels] for inputs, labels in super().__iter__())


def endless():
    return (random.randrange(COUNT) for _ in itertools.count())


# The options, the samples, and whether labels that are given apart can be matched to them.
LOADERS = {
    "shuffled": ({"batch_size": 5, "shuffle": True, "drop_last": True}, ALL, True),
    "with replacement": ({"sampler": data.RandomSampler(SET, True, 100)}, ALL, True),
    "weighted": ({"sampler": data.WeightedRandomSampler([1.0] * COUNT, 200)}, ALL, True),
    "weights of zero": ({"sampler": data.WeightedRandomSampler(np.arange(COUNT) % 2, 5)}, ODD, True),
    "distributed": ({"sampler": data.DistributedSampler(SET, 1, 0)}, ALL, True),
    "batch sampler": ({"batch_sampler": data.BatchSampler(data.RandomSampler(SET), 5, True)}, ALL, True),
    "lists of keys": (
        {"batch_size": None, "sampler": data.BatchSampler(data.RandomSampler(SET), 5, True)},
        ALL,
        True,
    ),
    "subset": ({"sampler": data.SubsetRandomSampler(torch.tensor(ODD))}, ODD, True),
    "unsorted subset": ({"sampler": data.SubsetRandomSampler(ODD[::-1])}, ODD, False),
    "a list with repeats": ({"sampler": [7, 3, 3, 5]}, [3, 5, 7], False),
    "own batches": ({"batch_sampler": [np.array([9, 1]), np.array([4])]}, [1, 4, 9], False),
    "a subclass": ({"sampler": Backwards(SET)}, ODD, False),
    "own shuffle of a subset": ({"sampler": Drawing(lambda: random.sample(ODD, len(ODD)))}, ODD, True),
    "endless": ({"sampler": Drawing(endless)}, ALL, True),
    "workers": ({"batch_size": 4, "shuffle": True, "num_workers": 2, "in_order": False}, ALL, True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_samplers(name):
    options, expected, takes_labels = LOADERS[name]
    loader = DataLoader(SET, **options)
    sampler = loader.batch_sampler
    assert positions(loader) == expected
    assert loader.batch_sampler is sampler
    if takes_labels:
        assert positions(loader, LABELS[expected]) == expected
    else:
        with pytest.raises(ValueError, match="an order of its own"):
            positions(loader, LABELS[expected])


@pytest.mark.parametrize(
    ("sampler", "cause"),
    [
        (data.DistributedSampler(SET, 2, 0), "one of 2 processes' shares"),
        (Drawing(lambda: random.sample(ALL, 5)), "other samples in each epoch"),
    ],
)
def test_samplers_that_stand_for_no_one_set(sampler, cause):
    with pytest.raises(ValueError, match=cause):
        positions(DataLoader(SET, 4, sampler=sampler))


def test_a_loaders_own_code_still_runs():
    samples = read_samples(Doubling(SET, 4, shuffle=True))
    np.testing.assert_array_equal(samples.take(ALL).arrays[0], 2 * INPUTS)


def test_random_transforms_repeat_and_spare_the_generators():
    class Noisy(data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return torch.tensor([random.random(), np.random.random(), torch.rand(()).item()])

    first = read_samples(Noisy()).take([0, 1, 2]).arrays[0]
    Noisy()[0]
    states = random.getstate(), np.random.get_state()[1].tolist()
    np.testing.assert_array_equal(read_samples(Noisy()).take([0, 1, 2]).arrays[0], first)
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (SET[row] for row in self.rows)


def split(worker):
    info = data.get_worker_info()
    info.dataset.rows = ALL[worker :: info.num_workers]


def split_in_two(worker):
    data.get_worker_info().dataset.rows = ALL[worker::2]


def open_all(worker):
    data.get_worker_info().dataset.rows = ALL


@pytest.mark.parametrize(
    ("rows", "setup"), [(ALL, split), (ALL, split_in_two), (ALL, None), (None, split), (None, open_all)]
)
def test_streams_with_workers(rows, setup):
    assert positions(DataLoader(Stream(rows), 5, num_workers=2, worker_init_fn=setup, drop_last=True)) == ALL


def test_a_stream_that_only_works_with_two_workers():
    with pytest.raises(ValueError, match="23 samples with 2 workers, 12 with one"):
        positions(DataLoader(Stream(None), 5, num_workers=2, worker_init_fn=split_in_two))


def same(inputs, labels):
    return inputs, labels


def in_python(inputs, labels):
    import tensorflow as tf

    return tf.numpy_function(np.copy, [inputs], tf.float32), labels


def shifted_and_back(source):
    """The functions share one variable, which has moved on since the first was traced."""
    for shift in (5.0, -5.0):
        source = source.map(lambda inputs, labels: (inputs + shift, labels))  # noqa: B023
    return source


PIPELINES = {
    "shuffled": (lambda source: source.shuffle(99), ALL),
    "remainder": (lambda source: source.shuffle(99).batch(5, drop_remainder=True).prefetch(1), ALL),
    "padded": (lambda source: source.shuffle(99).padded_batch(5, drop_remainder=True), ALL),
    "mapped": (lambda source: shifted_and_back(source.shuffle(99)).cache().batch(5).shuffle(3), ALL),
    "in Python": (lambda source: source.shuffle(99).map(in_python).batch(5), ALL),
    "racy": (lambda source: source.map(same, num_parallel_calls=4, deterministic=False).batch(5), ALL),
    "repeated": (lambda source: source.batch(5).repeat(3), ALL),
    "subset": (lambda source: source.shard(2, 1).shuffle(99).batch(4).map(same), ODD),
    "nothing dropped": (lambda source: source.take(20).shuffle(99).batch(5, True).map(same), ALL[:20]),
    "some batches": (lambda source: source.batch(5, True).take(2), ALL[:10]),
}


@pytest.fixture
def source():
    import tensorflow as tf

    # A seed that another test has set would count for every shuffle.
    tf.random.set_seed(None)
    return tf.data.Dataset.from_tensor_slices((INPUTS, LABELS))


@pytest.mark.parametrize("name", PIPELINES)
def test_tf_data(source, name):
    build, expected = PIPELINES[name]
    assert positions(build(source)) == expected


def test_tf_data_keeps_a_seeded_choice_and_refuses_what_it_cannot_undo(source):
    chosen = source.shuffle(99, seed=1, reshuffle_each_iteration=False).take(8)
    assert positions(chosen) == [int(inputs[0]) for inputs, _ in chosen] != ALL[:8]
    with pytest.raises(ValueError, match="random order that cannot be undone past its TakeDataset"):
        positions(source.shuffle(99).take(8))
    with pytest.raises(ValueError, match="leaves out 3 of its 23 samples"):
        positions(source.filter(lambda *_: True).batch(5, drop_remainder=True).map(same))
    with pytest.raises(ValueError, match="separate labels cannot be matched"):
        positions(source.shuffle(99), LABELS)
