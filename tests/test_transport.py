"""What a server can read, and what it cannot get past the key holders."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import tenseal

from pytest_dnnfault import RepairError, create_key
from pytest_dnnfault.repair.transport.encryption import Key, NoKey, _packed, _pieces, add_up, new_secret
from pytest_dnnfault.repair.transport.local import LocalLink
from pytest_dnnfault.repair.transport.messages import Answer, Failure
from pytest_dnnfault.repair.transport.node import ClientNode
from pytest_dnnfault.repair.transport.relay import total_of
from pytest_dnnfault.repair.transport.session import Session
from pytest_dnnfault.repair.transport.wire import decode, encode

KEY = Key(new_secret())
# Three ciphertexts long.
REQUEST = np.random.default_rng(0).normal(size=5000)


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
    "names swapped": lambda old, new: [replace(each, shapes={"one": [1], "product": [5000]}) for each in new],
}


@pytest.mark.parametrize("key", [KEY, NoKey()], ids=["encrypted", "plain"])
@pytest.mark.parametrize("cheat", CHEATS)
@pytest.mark.parametrize("same_repair", [True, False])
def test_only_the_true_sum_is_accepted(key, cheat, same_repair):
    server = Server(key)
    session = Session(server, key, 3)
    np.testing.assert_allclose(session.exchange(REQUEST)["product"], 6 * REQUEST, atol=1e-7)
    if not same_repair:
        session = Session(server, key, 3)
    server.choose = lambda: CHEATS[cheat](*server.answers)
    with pytest.raises(RepairError, match="fails its check"):
        session.exchange(REQUEST)


def test_an_old_piece_in_the_middle_of_one_answer_is_noticed():
    server = Server()
    session = Session(server, KEY, 3)
    session.exchange(REQUEST)
    old = server.answers[0]
    server.choose = lambda: [with_an_old_piece(old[0], server.answers[1][0]), *server.answers[1][1:]]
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
        assert [node.answer(parcel) for parcel in server.parcels] == [refusal] * 4


def test_the_server_sees_only_ciphertext():
    server = Server()
    Session(server, KEY, 3).exchange(REQUEST)
    context = tenseal.context_from(server.parcels[0].parameters)
    for answer in server.answers[0]:
        with pytest.raises(ValueError, match="secret_key"):
            tenseal.ckks_vector_from(context, _pieces(answer.values)[0]).decrypt()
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


def test_sums_are_exact_up_to_the_limit_and_refused_beyond():
    values = np.full(3000, 2.0**18 / 4)
    total = add_up(KEY.parameters, [KEY.encrypt(values, 4)] * 4)
    np.testing.assert_allclose(KEY.decrypt(total), 4 * values, rtol=0, atol=1e-7)
    with pytest.raises(ValueError, match="too large to encrypt"):
        KEY.encrypt(values * 1.01, 4)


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
