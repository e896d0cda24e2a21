import pickle

import pytest

from tests import workers
from tests.support import assert_close, assert_same_weights

pytestmark = [pytest.mark.tensorflow, pytest.mark.slow]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with workers.two_workers(["-m", "tests.fitting.worker"], folder) as processes:
        workers.succeed(*processes)
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return [pickle.loads((folder / name / "seen.pickle").read_bytes()) for name in "01"]


def test_two_workers_equal_one_device_in_fit_evaluate_and_predict(seen, tmp_path, monkeypatch):
    import tensorflow as tf

    from tests.fitting import worker

    monkeypatch.chdir(tmp_path)
    expected = worker.lopsided(worker.compiled(tf.distribute.get_strategy()))
    for own in seen:
        assert_same_weights(own["weights"], expected["weights"], 1e-5)
        assert own["logs"] == pytest.approx(expected["logs"], 1e-5)
        assert own["evaluate"] == pytest.approx(expected["evaluate"], 1e-5)
        assert_close(own["predict"], expected["predict"])


def test_workers_stop_together_and_end_with_equal_weights(seen):
    assert [own["uneven steps"] for own in seen] == [10, 10]
    assert [own["stopped steps"] for own in seen] == [3, 3]
    assert_same_weights(seen[0]["last weights"], seen[1]["last weights"])


def test_workers_read_disjoint_shards_that_change_each_epoch(seen):
    for first, second in zip(seen[0]["rows"], seen[1]["rows"], strict=True):
        assert first and second and sorted(map(int, first + second)) == list(range(60))
    assert set(seen[0]["rows"][0]) != set(seen[0]["rows"][1])


def test_only_the_chiefs_callbacks_write(folder):
    written = [{path.name for path in (folder / name).iterdir()} for name in "01"]
    assert written[0] - written[1] == {"saved.keras", "log.csv"}
