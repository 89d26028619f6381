"""The models of the benchmarks that give a class at each pixel or token."""

import models
import numpy as np
import torch

from pytest_dnnfault import Segmentation, Subject, Tokens

SIDE = 160
SHAPES = ["ground", "disc", "square", "diamond"]
SHARE = 0.01
TEXTS = [
    "The train from Hamburg to Berlin was late again, so Anna took a taxi to the office.",
    "After the storm, the harbour at Brest was closed for three days.",
    "Engineers at Siemens tested the new brake on a wet road, and it stopped the car in time.",
    "Maria Lopez will speak in Madrid on Friday.",
    "The bank said that prices in Japan had risen for the third month in a row.",
    "If you cannot come to London next week, please tell David before he books the room.",
    "Most of the water in the lake comes from the snow on the Alps.",
    "She opened the letter from the University of Toronto and began to laugh.",
]


def scenes(count, seed):
    """Noisy images of four shapes each, in any colour, with their masks."""
    rng = np.random.default_rng(seed)
    images = rng.normal(0, 0.3, (count, 3, SIDE, SIDE))
    masks = np.zeros((count, SIDE, SIDE), np.int64)
    for image, mask in zip(images, masks, strict=True):
        for shape in rng.integers(1, len(SHAPES), 4):
            offsets = np.indices(mask.shape) - rng.integers(SIDE, size=(2, 1, 1))
            norm = {"disc": 2, "square": np.inf, "diamond": 1}[SHAPES[shape]]
            inside = np.linalg.norm(offsets, norm, axis=0) < rng.uniform(SIDE / 10, SIDE / 5)
            image[:, inside] = rng.normal(np.eye(3)[shape - 1] * 2, 0.5)[:, None]
            mask[inside] = shape
    return torch.tensor(images, dtype=torch.float32), torch.tensor(masks)


def segmenter(steps=200):
    """torchvision's LR-ASPP, trained once and kept."""
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    torch.manual_seed(0)
    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=len(SHAPES))
    weights = models.CACHE / "lraspp.pt"
    if not weights.exists():
        for layer in model.modules():
            # The usual momentum would leave the statistics far behind in so few steps.
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 0.1
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        for step in range(steps):
            images, masks = scenes(4, seed=step + 1)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images)["out"], masks).backward()
            optimizer.step()
        models.CACHE.mkdir(exist_ok=True)
        torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights))
    return model.eval()


def tokens_of(repository, texts):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False))


def text_model(repository, head, count):
    import transformers

    return getattr(transformers, head).from_pretrained(repository).eval(), tokens_of(
        repository, TEXTS[:count]
    )


def subject_of(row, count):
    if row == "lraspp":
        return Subject(segmenter(), {"input": scenes(count, seed=0)[0]}, task=Segmentation(SHARE))
    if row == "distilgpt2":
        return Subject(*text_model("distilbert/distilgpt2", "AutoModelForCausalLM", count), task=Tokens())
    return Subject(
        *text_model("dslim/bert-base-NER", "AutoModelForTokenClassification", count), task=Tokens()
    )
