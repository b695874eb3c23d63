"""Makes photographs of strips of digits, seen at an angle.

The handwriting is real: "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository, CC BY 4.0), as scikit-learn ships it. The strips are not: this
script lays the digits side by side on paper, and tilts the paper.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

DIGITS = 5
PHOTO_HEIGHT, PHOTO_WIDTH = 128, 192
_CELL = 32


@dataclass(frozen=True)
class Handwriting:
    images: np.ndarray  # [count, 8, 8], ink from 0 to 1.
    labels: np.ndarray


def load_handwriting() -> tuple[Handwriting, Handwriting]:
    """Digits to train on, and 360 others that are held out."""
    digits = load_digits()
    train, test = train_test_split(
        np.arange(len(digits.target)), test_size=360, stratify=digits.target, random_state=0
    )
    images = digits.images.astype(np.float32) / 16
    return (
        Handwriting(images[train], digits.target[train]),
        Handwriting(images[test], digits.target[test]),
    )


def photograph(hand: Handwriting, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Uses each digit at most once. Returns RGB ``uint8`` ``[strips, 3, H, W]``, and labels."""
    order = rng.permutation(len(hand.labels))
    order = order[: len(order) // DIGITS * DIGITS].reshape(-1, DIGITS)
    photos = np.stack([_tilt(_write(hand.images[strip]), rng) for strip in order])
    return np.ascontiguousarray(photos.transpose(0, 3, 1, 2)), hand.labels[order]


def _write(digits: np.ndarray) -> np.ndarray:
    cells = [np.pad(cv2.resize(digit, (_CELL - 8, _CELL - 8)), 4) for digit in digits]
    ink = np.concatenate(cells, axis=1)[..., None]
    return np.asarray((1 - ink) * (245, 240, 225) + ink * (20, 30, 90), np.float32)


def _tilt(paper: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = paper.shape[:2]
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32) - 0.5
    x, y = ((corners - (width / 2, height / 2)) * rng.uniform(0.75, 0.95)).T
    depth = 1 + x * rng.uniform(-0.002, 0.002) + y * rng.uniform(-0.002, 0.002)
    turned = (x + 1j * y) / depth * np.exp(1j * np.radians(rng.uniform(-22, 22)))
    seen = np.stack([turned.real, turned.imag], axis=1)
    seen += (PHOTO_WIDTH / 2, PHOTO_HEIGHT / 2) - (seen.max(axis=0) + seen.min(axis=0)) / 2
    photo = cv2.warpPerspective(
        paper,
        cv2.getPerspectiveTransform(corners, seen.astype(np.float32)),
        (PHOTO_WIDTH, PHOTO_HEIGHT),
        borderValue=tuple(rng.uniform(25, 70, 3)),
    )
    noise = 4 * rng.standard_normal((PHOTO_HEIGHT, PHOTO_WIDTH, 1), np.float32)
    return np.asarray((photo + noise).clip(0, 255), np.uint8)
