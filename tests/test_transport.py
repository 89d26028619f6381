"""What a server can read, and what it cannot get past the key holders."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import tenseal

from pytest_dnnfault import RepairError, create_key
from pytest_dnnfault.repair.transport.cropping import Patch
from pytest_dnnfault.repair.transport.encryption import (
    MOST_CLIENTS,
    Key,
    NoKey,
    _packed,
    _pieces,
    add_up,
    new_secret,
)
from pytest_dnnfault.repair.transport.local import LocalLink
from pytest_dnnfault.repair.transport.messages import Answer, Failure
from pytest_dnnfault.repair.transport.node import ClientNode
from pytest_dnnfault.repair.transport.relay import total_of
from pytest_dnnfault.repair.transport.session import Session
from pytest_dnnfault.repair.transport.wire import decode, encode

KEY = Key(new_secret())
# Three ciphertexts long.
REQUEST = np.random.default_rng(0).normal(size=9000)


class Multiplier:
    def answer(self, request, seat):
        return {"product": request * (seat.position + 1), "one": np.ones(1)}


class Server(LocalLink):
    """Keeps all that it sees, and adds up the answers that `choose` gives it."""

    def __init__(self, key=KEY):
        self.nodes = [ClientNode(name, key, Multiplier) for name in "abc"]
        super().__init__(self.nodes, 60)
        self.parcels = []
        self.answers = []
        self.choose = lambda: self.answers[-1]

    def deliver(self, parcel):
        self.parcels.append(parcel)
        self.answers.append([node.answer(parcel) for node in self.nodes])
        return total_of(parcel, dict(zip("abcd", self.choose(), strict=False)))


def with_an_old_piece(old, new):
    pieces = _pieces(new.values)
    pieces[1] = _pieces(old.values)[1]
    return replace(new, values=_packed(pieces))


CHEATS = {
    "the earlier sum": lambda old, new: old,
    "one earlier answer": lambda old, new: [old[0], *new[1:]],
    "one left out": lambda old, new: new[1:],
    "one twice": lambda old, new: [*new, new[0]],
    "one in another's place": lambda old, new: [new[0], new[0], new[2]],
    "names swapped": lambda old, new: [replace(each, forms=each.forms[::-1]) for each in new],
}


@pytest.mark.parametrize("key", [KEY, NoKey()], ids=["encrypted", "plain"])
@pytest.mark.parametrize("cheat", CHEATS)
@pytest.mark.parametrize("same_repair", [True, False])
@pytest.mark.parametrize("part", [0, 1], ids=["outline", "values"])
def test_only_the_true_sum_is_accepted(key, cheat, same_repair, part):
    server = Server(key)
    session = Session(server, key, 3)
    np.testing.assert_allclose(session.exchange(REQUEST)["product"], 6 * REQUEST, atol=1e-7)
    if not same_repair:
        session = Session(server, key, 3)
    # The answers of an exchange are its outline, and then its values.
    server.choose = lambda: (
        CHEATS[cheat](server.answers[part], server.answers[-1])
        if len(server.answers) == 3 + part
        else server.answers[-1]
    )
    with pytest.raises(RepairError, match="fails its check"):
        session.exchange(REQUEST)


def test_an_old_piece_in_the_middle_of_one_answer_is_noticed():
    server = Server()
    session = Session(server, KEY, 3)
    session.exchange(REQUEST)
    old = server.answers[1][0]
    server.choose = lambda: (
        [with_an_old_piece(old, server.answers[3][0]), *server.answers[3][1:]]
        if len(server.answers) == 4
        else server.answers[-1]
    )
    with pytest.raises(RepairError, match="fails its check"):
        session.exchange(REQUEST * 1.001)


def test_a_node_answers_an_order_once_and_none_from_before_it_started():
    server = Server()
    for _ in range(2):
        session = Session(server, KEY, 3)
        session.exchange(REQUEST)
        session.exchange(REQUEST)
    assert all(isinstance(answer, Answer) for answers in server.answers for answer in answers)
    refusal = Failure("a", b"it was sent an old order, or one for other nodes")
    for node in (server.nodes[0], ClientNode("a", KEY, Multiplier)):
        assert [node.answer(parcel) for parcel in server.parcels] == [refusal] * 8


def test_the_server_sees_only_ciphertext():
    server = Server()
    Session(server, KEY, 3).exchange(REQUEST)
    context = tenseal.context_from(server.parcels[0].parameters)
    for answer in server.answers[0]:
        with pytest.raises(ValueError, match="secret_key"):
            tenseal.bfv_vector_from(context, _pieces(answer.values)[0]).decrypt()
    assert REQUEST[:2].tobytes() not in encode([server.parcels, server.answers])

    plain = Server(NoKey())
    Session(plain, NoKey(), 3).exchange(REQUEST)
    assert REQUEST[:2].tobytes() in encode(plain.parcels)


def test_the_server_cannot_read_an_error():
    server = Server()
    with pytest.raises(RepairError, match="Client 'a' failed: TypeError: unsupported operand"):
        Session(server, KEY, 3).exchange(None)
    assert b"operand" not in encode(server.answers)


@pytest.mark.parametrize(
    ("key", "cause"), [(Key(new_secret()), "its key is not the federation's"), (NoKey(), "it has no key")]
)
def test_a_client_with_the_wrong_key_is_named(key, cause):
    link = LocalLink([ClientNode("a", KEY, Multiplier), ClientNode("b", key, Multiplier)], 60)
    with pytest.raises(RepairError, match=f"Client 'b' failed: {cause}"):
        Session(link, KEY, 2).exchange(REQUEST)


class Giver:
    def __init__(self, replies):
        self.replies = replies

    def answer(self, request, seat):
        return self.replies[seat.position]


def session_of(replies, key=KEY):
    nodes = [ClientNode(f"client {n}", key, lambda: Giver(replies)) for n in range(len(replies))]
    return Session(LocalLink(nodes, 60), key, len(nodes))


@pytest.mark.parametrize("seed", range(6))
def test_sums_of_any_size_keep_their_digits_and_equal_the_plain_ones(seed):
    rng = np.random.default_rng(seed)
    clients = rng.integers(1, 8)
    scale = 10.0 ** rng.integers(-25, 25)
    size = rng.integers(1, 14_000)
    replies = [
        {
            "short": (scale * rng.normal(size=size)).astype("f4"),
            "all at their largest": np.array([scale, -scale, scale, scale], "f4"),
            "long": scale * rng.normal(size=(3, 5)),
            "counts": rng.integers(0, 2**40, 7),
            "flags": rng.random(50) < 0.1,
        }
        for _ in range(clients)
    ]
    sums, plain = (session_of(replies, key).exchange(None) for key in (KEY, NoKey()))
    np.testing.assert_equal(sums, plain)
    for name, bits in {"short": 14, "all at their largest": 14, "long": 45, "counts": np.inf}.items():
        own = np.array([reply[name] for reply in replies], float)
        assert np.abs(sums[name] - own.sum(0)).max() <= clients**2 * np.abs(own).max() / 2**bits
    np.testing.assert_array_equal(sums["flags"], np.any([reply["flags"] for reply in replies], axis=0))


def test_a_value_takes_under_six_bytes_and_an_array_of_zeros_none():
    def bytes_for(values):
        session = session_of([{"values": values}])
        np.testing.assert_array_equal(session.exchange(None)["values"], values)
        return session.bytes_sent

    least = bytes_for(np.zeros(1, "f4"))
    assert bytes_for(np.zeros(10**6, "f4")) < least + 100
    assert bytes_for(np.ones(10**6, "f4")) < least + 5.5e6


@pytest.mark.parametrize("shape", [(300, 100), (60, 50, 3, 3), (1, 20_000)])
@pytest.mark.parametrize("seed", range(3))
def test_slices_of_zeros_come_back_as_zeros_and_the_rest_as_its_sum(shape, seed):
    rng = np.random.default_rng(seed)
    replies = []
    for _ in range(3):
        values = rng.integers(-9, 9, shape).astype("f4")
        for axis, length in enumerate(shape):
            np.moveaxis(values, axis, 0)[rng.random(length) < 0.5] = 0
        replies.append({"before": np.ones(shape, "f4"), "sparse": values, "after": -values})
    sums = session_of(replies).exchange(None)
    np.testing.assert_equal(sums, {name: sum(reply[name] for reply in replies) for name in replies[0]})


def test_the_rows_of_an_embedding_that_no_client_touched_do_not_travel():
    def bytes_for(rows):
        table = np.zeros((2000, 500), "f4")
        table[rows] = 1
        session = session_of([{"table": table}])
        session.exchange(None)
        return session.bytes_sent

    assert bytes_for(slice(None, None, 50)) < bytes_for(slice(None)) / 20


@pytest.mark.parametrize("shape", [(), (7,), (20_000,), (300, 100), (60, 50, 3, 3)])
@pytest.mark.parametrize("changes", [1, 20, 100_000])
def test_a_patch_turns_the_old_weights_into_the_new_with_few_values(shape, changes):
    rng = np.random.default_rng(changes)
    old = np.asarray(rng.normal(size=shape))
    new = old.copy()
    new.reshape(-1)[rng.integers(new.size, size=changes)] += 1
    patch = decode(encode(Patch.between(old, new)))
    np.testing.assert_array_equal(patch.applied(old), new)
    assert (old != new).any()
    assert Patch.between(old, old.copy()) is None
    assert patch.values.size <= max(7, changes ** len(shape))


def test_the_most_clients_add_up_exactly():
    values = np.random.default_rng(0).integers(-(2**36), 2**36, 4096)
    total = add_up(KEY.parameters, [KEY.encrypt(values) for _ in range(MOST_CLIENTS)])
    np.testing.assert_array_equal(KEY.decrypt(total), MOST_CLIENTS * values)
    with pytest.raises(ValueError, match="The number of clients is 1001"):
        session_of([{}] * (MOST_CLIENTS + 1))


def test_a_node_serves_several_repairs_at_once_and_forgets_those_that_end():
    server = Server()
    sessions = [Session(server, KEY, 3) for _ in range(5)]
    for session in [*sessions[:4], *sessions[:4]]:
        assert session.exchange(REQUEST)["one"] == 3
    sessions[3].close()
    sessions[4].exchange(REQUEST)
    assert sessions[0].exchange(REQUEST)["one"] == 3
    Session(server, KEY, 3).exchange(REQUEST)
    with pytest.raises(RepairError, match="at most 4 repairs at a time"):
        sessions[1].exchange(REQUEST)


def test_a_key_of_another_scheme_is_refused(tmp_path):
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 4096, coeff_mod_bit_sizes=[60, 49])
    (tmp_path / "key").write_bytes(context.serialize(save_secret_key=True))
    with pytest.raises(ValueError, match="another scheme than BFV, so make a new one"):
        Key.read(tmp_path / "key")


def test_a_key_file_is_private_never_overwritten_and_holds_a_secret(tmp_path):
    path = tmp_path / "key"
    create_key(path)
    assert path.stat().st_mode & 0o077 == 0
    with pytest.raises(FileExistsError):
        create_key(path)
    path.write_bytes(Key.read(path).parameters)
    with pytest.raises(ValueError, match="not a key from create_key: it holds no secret"):
        Key.read(path)


def test_records_come_back_equal_and_are_never_pickles():
    message = [Answer(b"\0\1", {"array": [2, 3]}), Failure("north", b"", sealed=True), None, float("inf")]
    assert decode(encode(message)) == message
    with pytest.raises(ValueError, match="pickle"):
        decode(pickle.dumps(message))
    with pytest.raises(ValueError, match="pickle"):
        encode(np.array([message], object))
