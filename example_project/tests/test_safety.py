"""The safety case: on this memory, at most 30 silent wrong answers in a billion hours."""

from pytest_dnnfault import Hardware, assess, run_campaign

HARDWARE = Hardware(
    fit_per_megabit=1000, inference_seconds=0.01, inferences_per_hour=36_000, reload_seconds=1
)


def test_silent_wrong_answers_are_rare(fault_subject, fault_campaign):
    weights = run_campaign(fault_subject, target="weights")
    assess(fault_campaign, weights, hardware=HARDWARE, protection={"head.1.weight": "ecc"}).assert_fit(30)
