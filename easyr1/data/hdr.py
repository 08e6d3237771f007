"""Showing an HDR frame as a player does on an ordinary screen. Taken as it is stored, it looks washed out.

The curves are those of ITU-R BT.2100, and the white level is that of BT.2408. FFmpeg's own conversion takes seconds to
set up for each clip, so this one is a lookup table that is made once.
"""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

PQ, HLG = 16, 18  # as a stream's header numbers its transfer functions

_WHITE_NITS = 203
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_KNEE = 0.75  # of white. Brighter light is compressed, so that highlights keep their detail.
_TABLE_SIZE = 65


def as_standard_range(picture: Image.Image, transfer: int) -> Image.Image:
    """An RGB frame with this transfer function, in BT.709. Any frame that is not HDR is returned as it is."""
    return picture.filter(_table(transfer)) if transfer in (PQ, HLG) else picture


@cache
def _table(transfer: int) -> ImageFilter.Color3DLUT:
    signal = np.indices((_TABLE_SIZE,) * 3).reshape(3, -1)[::-1].T / (_TABLE_SIZE - 1)  # [colours, 3], red fastest
    nits = _pq_nits(signal) if transfer == PQ else _hlg_nits(signal)
    light = (nits / _WHITE_NITS @ _BT2020_TO_BT709.T).clip(min=0)
    excess = (light - _KNEE).clip(min=0) / (1 - _KNEE)
    light = light.clip(max=_KNEE) + (1 - _KNEE) * excess / (1 + excess)
    return ImageFilter.Color3DLUT(_TABLE_SIZE, (light ** (1 / 2.4)).astype(np.float32))


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / 78.84375)
    return 10000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """On a display of 1,000 nits, whose system gamma is 1.2."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ _LUMINANCE)[:, None] ** 0.2
