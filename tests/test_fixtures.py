"""When the plugin's fixtures are set up, and who sees the faults of `faulty_model`."""

import pytest
from projects import Project


def test_a_markers_fixture_comes_after_those_listed_and_wider_scopes_still_come_first(pytester):
    project = Project(
        pytester,
        """
        order = []

        @pytest.fixture(scope="module", params=["a", "b"])
        def model(request):
            order.append("model")

        @pytest.fixture
        def fault_subject(model):
            order.append("subject")
            return new_subject()

        @pytest.fixture
        def listed():
            order.append("listed")

        @pytest.fixture
        def used():
            order.append("used")

        @pytest.mark.fault_campaign(trials=20)
        class TestMarkedClass:
            @pytest.mark.usefixtures("used")
            @pytest.mark.parametrize("number", [1])
            def test_order(self, listed, number):
                assert order == ["model", "used", "listed", "subject"]
                order.clear()

        def test_unmarked(request):
            assert request.fixturenames == ["request"]
        """,
    )
    project.run().assert_outcomes(passed=3)


def test_a_campaign_sees_what_the_fixtures_before_it_did_to_the_model(pytester):
    project = Project(
        pytester,
        """
        pytestmark = pytest.mark.fault_campaign(trials=20)

        @pytest.fixture
        def damaged(fault_subject):
            fault_subject.model[0].weight.data[0, 0] = 0

        def test_listed(damaged, fault_campaign):
            assert fault_campaign.accuracy()["estimate"].item() == pytest.approx(2 / 3)

        def test_marked_only(damaged): ...
        """,
    )
    project.run().assert_outcomes(passed=2)
    (campaign,) = project.read()["campaigns"]
    assert campaign["accuracy"]["estimate"] == pytest.approx(2 / 3)
    assert len(campaign["tests"]) == 2


def test_only_the_test_and_the_fixtures_that_ask_for_the_faulty_model_meet_its_faults(pytester):
    project = Project(
        pytester,
        """
        pytestmark = pytest.mark.bit_flip("1", index=0, bit=31)

        def right(model):
            return int((model(INPUTS).argmax(1) == LABELS).sum())

        @pytest.fixture
        def clean(fault_subject):
            return right(fault_subject.model)

        @pytest.fixture
        def wrapped(faulty_model):
            yield faulty_model
            assert right(faulty_model) == 8

        @pytest.fixture
        def faulty(wrapped):
            return right(wrapped)

        @pytest.fixture
        def requested(request):
            return right(request.getfixturevalue("faulty_model"))

        def test_before(clean, faulty_model):
            assert (clean, right(faulty_model)) == (12, 8)

        def test_after(faulty_model, clean):
            assert (clean, right(faulty_model)) == (12, 8)

        def test_marker_only(clean, fault_subject):
            assert (clean, right(fault_subject.model)) == (12, 8)

        def test_struck_in_a_fixture_only(faulty, clean):
            assert (clean, faulty) == (12, 8)

        def test_through_request(faulty_model, requested, request):
            assert (request.getfixturevalue("clean"), requested, right(faulty_model)) == (12, 8, 8)
        """,
    )
    project.plain().assert_outcomes(passed=5)


def test_a_campaign_beside_the_faulty_model_is_the_campaign_without_it(pytester):
    project = Project(
        pytester,
        """
        def gate(campaign):
            first_stage = len(campaign.trials)
            campaign.baseline(tolerance=0.2)
            assert len(campaign.so_far().trials) > first_stage

        @pytest.mark.bit_flip("1", index=0, bit=31)
        @pytest.mark.trustworthy(0.9, p=0.01)
        def test_both(faulty_model, fault_campaign):
            gate(fault_campaign)
            assert (faulty_model(INPUTS).argmax(1) == LABELS).sum() == 8

        @pytest.mark.trustworthy(0.9, p=0.01)
        def test_campaign(fault_campaign):
            gate(fault_campaign)
        """,
    )
    entries = []
    for test in ("test_both", "test_campaign"):
        update = [f"--fault-baseline={test}.json", "--fault-baseline-update", "--cache-clear"]
        project.run("-k", test, *update).assert_outcomes(passed=1)
        entries += project.read(f"{test}.json")["tests"].values()
    assert entries[0] == entries[1]


def test_a_fault_that_never_struck_fails_the_test_once(pytester):
    project = Project(
        pytester,
        """
        import unittest
        pytestmark = pytest.mark.bit_flip("1", index=0, bit=31)

        def test_never_runs_the_model(faulty_model): ...
        def test_fails_anyway(faulty_model): assert 1 == 2
        def test_skips(faulty_model): pytest.skip()

        @pytest.fixture
        def broken(faulty_model): raise OSError
        def test_broken_setup(broken): ...

        class TestCase(unittest.TestCase):
            def test_skips(self): self.skipTest("no")
        """,
    )
    result = project.plain("-rf", "-vv")
    result.assert_outcomes(failed=2, skipped=2, errors=1)
    result.stdout.fnmatch_lines(
        ["FAILED *never_runs_the_model - Failed: *never*", "FAILED *anyway - assert 1 == 2"]
    )


def test_a_repair_is_reused_only_for_an_equal_federation_and_equal_options(pytester):
    project = Project(
        pytester,
        """
        import blobs, numpy as np

        QUICK = {"rounds": 1, "control": False, "encrypt": False}
        made = []

        @pytest.fixture(scope="module")
        def fault_federation():
            return blobs.federation()

        @pytest.fixture
        def edited(fault_federation):
            next(fault_federation.model.parameters()).data += 1

        @pytest.fixture
        def number(federated_repair):
            made.append(federated_repair)
            return len(set(map(id, made)))

        @pytest.mark.federated_repair(classes=[1, 2], **QUICK)
        def test_first(number): assert number == 1

        @pytest.mark.federated_repair(classes=np.array([1, 2]), **QUICK)
        def test_equal(number): assert number == 1

        @pytest.mark.federated_repair(classes=[1, 3], **QUICK)
        def test_other_classes(number): assert number == 2

        @pytest.mark.federated_repair(classes=[1, 2], **QUICK)
        def test_edited(edited, number): assert number == 3
        """,
    )
    project.run().assert_outcomes(passed=4)


@pytest.mark.parametrize("obstacle", [".pytest_cache", ".pytest_cache/d"])
def test_campaigns_run_without_a_cache_folder(pytester, obstacle):
    project = Project(pytester, "def test_it(fault_campaign): fault_campaign.assert_failure_rate(0.9)")
    (project.path / obstacle).parent.mkdir(exist_ok=True)
    (project.path / obstacle).write_text("a file where the folder should be")
    project.run().assert_outcomes(passed=1)
