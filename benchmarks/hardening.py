"""Risk, clean answers and time of hardened and monitored models, beside plain range clamping."""

import copy
import time

import models
import numpy as np
import position_models
import torch
from torch import nn

from pytest_dnnfault import Classification, Hardware, Subject, Tokens, assess, harden, run_campaign

# Samples for calibration, for clean answers and for faults; trials for activations and for weights; batch size.
ROWS = {
    "signs": (2000, 3000, 300, 2_000_000, 600_000, 32),
    "resnet18": (60, 1140, 16, 100_000, 30_000, 1),
    "vgg16": (60, 190, 8, 30_000, 16_000, 1),
    "vit": (60, 570, 8, 24_000, 14_000, 1),
    "distilgpt2": (48, 8, 8, 24_000, 16_000, 8),
}
# Activations and weights are exposed equally long, so every stored bit has one error rate.
ONE_RATE = Hardware(fit_per_megabit=1000, inference_seconds=1, inferences_per_hour=3600, reload_seconds=2)
# Common failures show in fewer trials.
THINNING = {"plain": 0.25, "clamped": 0.25, "hardened": 1, "monitored": 0.5}
CLAMPED = ("relu", "gelu", "pool")


def clamped(model, batches):
    """Ranger's way: activation functions and pools saturate at the ends of the range that was seen."""
    twin = copy.deepcopy(model)
    ranges = {}

    def note(layer, _, output):
        low, high = ranges.get(layer, (np.inf, -np.inf))
        ranges[layer] = min(low, output.min().item()), max(high, output.max().item())

    leaves = {path: each for path, each in twin.named_modules() if not list(each.children())}
    chosen = {
        path: each for path, each in leaves.items() if any(w in type(each).__name__.lower() for w in CLAMPED)
    }
    hooks = [each.register_forward_hook(note) for each in chosen.values()]
    answers(twin, batches)
    for hook in hooks:
        hook.remove()
    for path, layer in chosen.items():
        if layer in ranges:
            clamp = nn.Hardtanh(*ranges[layer], inplace=True)
            twin.set_submodule(path, clamp if type(layer) is nn.ReLU else nn.Sequential(layer, clamp))
    return twin.eval()


def batches_of(inputs, size):
    if isinstance(inputs, dict):
        count = len(inputs["input_ids"])
        return [
            {name: each[start : start + size] for name, each in inputs.items()}
            for start in range(0, count, size)
        ]
    return inputs.split(size)


@torch.no_grad()
def scores(model, batch):
    if isinstance(batch, dict):
        batch = {name: each.to(models.DEVICE) for name, each in batch.items()}
        return model(**batch).logits[batch["attention_mask"] > 0]
    found = model(batch.to(models.DEVICE))
    return getattr(found, "logits", found)


def answers(model, batches):
    """-1 for an inference that is flagged."""
    found = [scores(model, batch) for batch in batches]
    return torch.cat([torch.where(each.isfinite().all(1), each.argmax(1), -1) for each in found])


def times(candidates, batch, seconds=6):
    """The median of calls that take turns."""
    taken = {name: [] for name in candidates}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(taken["plain"]) < 7:
        for name, model in candidates.items():
            started = time.perf_counter()
            scores(model, batch).cpu()
            taken[name].append(time.perf_counter() - started)
    return {name: np.median(each) for name, each in taken.items()}


def inputs_of(row, data):
    """The model, and its samples for calibration, clean answers and faults. The first are apart from the others."""
    calibrated, judged, struck, *_ = ROWS[row]
    if row == "distilgpt2":
        model, unseen = position_models.text_model("distilbert/distilgpt2", "AutoModelForCausalLM", judged)
        calibration = position_models.tokens_of("distilbert/distilgpt2", models.SENTENCES[:calibrated])
        return model.to(models.DEVICE), calibration, unseen, Subject(model, unseen, task=Tokens())
    model, images, _ = models.load(row, data, calibrated + judged)
    if row != "signs":
        images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
    unseen = images[calibrated:]
    # There are few photographs, so further ones are mirrored and shifted.
    views = [unseen, unseen.flip(3), *(unseen.roll(step, axis) for step in (-40, 40) for axis in (2, 3))]
    subject = Subject(model, unseen[:struck], task=Classification())
    return model, images[:calibrated], torch.cat(views)[:judged], subject


def campaign_of(subject, target, trials):
    """About so many trials, allotted by bits."""
    sites = sum(site.target == target and not site.by_name_only for site in subject.sites)
    campaign = run_campaign(subject, target=target, max_trials=max(trials // sites, 16))
    return campaign.deepened(campaign.stages.available)


def span(row, unit=1):
    return "{:.4g} [{:.4g}, {:.4g}]".format(*(row[name] / unit for name in ("estimate", "lower", "upper")))


def risks(row, title, subject, thinning):
    """Prints the FIT and the sinks that NaN does not explain, and gives the FIT by class."""
    started = time.perf_counter()
    campaigns = [
        campaign_of(subject, target, int(trials * thinning))
        for target, trials in zip(("activations", "weights"), ROWS[row][3:5], strict=True)
    ]
    for name, own in (("activations", campaigns[:1]), ("weights", campaigns[1:]), ("all sites", campaigns)):
        safety = assess(*own, hardware=ONE_RATE)
        table = safety.table()
        print(
            f"{row}, {title}, {name}: FIT {span(safety.fit().iloc[0])}, {table['bits'].sum() / 1e6:.1f} Mbit, "
            f"{table['trials'].sum():,} trials, coverage {span(safety.diagnostic_coverage().iloc[0], 0.01)}%, "
            f"worst {table['fit'].nlargest(3).round(1).to_dict()}"
        )
    if row == "distilgpt2":
        # FT2 strikes only the outputs of the dense layers inside the blocks.
        others = {
            site: "ecc"
            for site, kind in table["kind"].items()
            if kind != "Conv1D" and site in campaigns[0].evidence.site_index
        }
        inner = assess(campaigns[0], hardware=ONE_RATE, protection=others)
        print(f"{row}, {title}, inner dense layers: FIT {span(inner.fit().iloc[0])}")
    sinks = {
        each for campaign in campaigns for each in campaign.sinks().query("not only_through_nan")["class"]
    }
    fallbacks = {campaign.fallback for campaign in campaigns}
    print(
        f"{row}, {title}: sinks {sorted(sinks)}, plain: {fallbacks}, {time.perf_counter() - started:.0f} s",
        flush=True,
    )
    return safety.fit("class")


def measure(row, data, parts, variants, scale):
    model, calibration, unseen, subject = inputs_of(row, data)
    makers = {
        "plain": lambda: subject,
        "clamped": lambda: subject.with_model(clamped(model, batches_of(calibration, 10))),
        "hardened": lambda: harden(subject, calibration),
        "monitored": lambda: harden(subject, calibration, monitor=True),
    }
    subjects = {title: makers[title]() for title in variants}
    candidates = {"plain": model} | {title: each.model for title, each in subjects.items()}
    if "time" in parts:
        for size in sorted({1, ROWS[row][5]}):
            taken = times(candidates, batches_of(unseen, size)[0])
            extra = {title: f"{each / taken['plain'] - 1:+.1%}" for title, each in taken.items()}
            print(f"{row}, batch of {size}: {taken['plain'] * 1e3:.2f} ms, {extra}", flush=True)
    if "answers" in parts:
        found = {title: answers(each, batches_of(unseen, 10)) for title, each in candidates.items()}
        changed = {title: int((each != found["plain"]).sum()) for title, each in found.items()}
        print(f"{row}: changed or flagged among {len(found['plain']):,} clean answers: {changed}", flush=True)
    if "risk" in parts:
        fits = {title: risks(row, title, each, scale * THINNING[title]) for title, each in subjects.items()}
    if "risk" in parts and {"plain", "hardened"} <= set(variants):
        grown = fits["hardened"].index[fits["hardened"]["lower"] > fits["plain"]["upper"]]
        print(f"{row}: classes whose FIT hardening is shown to raise: {list(grown)}", flush=True)


if __name__ == "__main__":
    parser = models.parser(__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--parts", nargs="+", default=["time", "answers", "risk"])
    parser.add_argument("--variants", nargs="+", default=list(THINNING))
    parser.add_argument("--scale", type=float, default=1, help="a factor on the trials")
    options = parser.parse_args()
    for name in options.rows:
        models.in_own_process(measure, name, options.data, options.parts, options.variants, options.scale)
