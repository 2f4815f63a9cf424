import numpy as np
import pytest
import scipy.io

from tests.training.runs import make_config, train_model
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.training.label_vectors import read_label_vectors

GLOVE = "the 9 9\ndog 1 2\nhot 3 0\nt-shirt 5 5\nshirt 0 7\n"


def read(tmp_path, content, names, name="glove.txt"):
    (tmp_path / name).write_bytes(content.encode())
    return read_label_vectors(Location.of(tmp_path / name), names).tolist()


@pytest.mark.parametrize(
    "content", [GLOVE, "\ufeff5 2\n" + GLOVE.replace("\n", "\r\n\r\n").replace(" ", "\t")]
)
def test_a_label_gets_its_own_vector_or_the_mean_of_its_words(tmp_path, content):
    assert read(tmp_path, content, ["Dog", "hot_dog", "T-shirt"]) == [[1, 2], [2, 1], [5, 5]]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("dog 1 2\n", "glove.txt", "no vector for 1 of the labels, such as 'cat'"),
        ("dog 1 2\ncat 1,5 2\n", "glove.txt", "Line 2"),
        ("dog 1 2\ncat 1\n", "glove.txt", "differ in length"),
        ("dog 1 2\ncat 1 nan\n", "glove.txt", "not finite"),
        ("dog 1 2\n", "vectors.mat", "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, name, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, ["dog", "cat"], name)


def test_the_communitys_mat_file(data):
    file = data / "label_vectors" / "mirflickr-inp-glove6B.mat"
    vectors = read_label_vectors(Location.of(file), list("abcdefghijklmnopqrstuvwx"))
    assert vectors == pytest.approx(scipy.io.loadmat(file)["inp"]) and vectors.shape == (24, 300)
    with pytest.raises(UserError, match="each of the 3 labels"):
        read_label_vectors(Location.of(file), list("abc"))


def test_the_file_feeds_the_label_graph_and_a_changed_file_makes_another_config(dataset, tmp_path):
    file, configs = tmp_path / "vectors.mat", []
    for vectors in (np.ones((5, 7)), np.eye(5, 7)):
        scipy.io.savemat(file, {"inp": vectors})
        configs.append(make_config(dataset, label_vectors=str(file)))
    assert configs[0] != configs[1]
    assert np.array_equal(
        train_model(dataset, label_vectors=str(file)).diagnostics["label_vectors"], np.eye(5, 7)
    )
