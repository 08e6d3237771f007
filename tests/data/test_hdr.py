"""HDR clips, made from known colours by the formulas of ITU-R BT.2100 and BT.2408."""

import av
import numpy as np
import pytest

from easyr1.data.blobs import Blob
from easyr1.data.videos import read_frames

COLOURS = np.array([[128, 128, 128], [200, 60, 60], [70, 160, 80], [70, 80, 200], [214, 172, 140], [30, 30, 30]])
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
LUMINANCE = np.array([0.2627, 0.6780, 0.0593])


def hlg(nits):
    scene = nits / 1000 * (nits @ LUMINANCE / 1000)[:, None] ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def pq(nits):
    power = (nits / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


@pytest.mark.parametrize(("curve", "transfer"), [(hlg, 18), (pq, 16)])
def test_an_hdr_clip_shows_its_true_colours_and_keeps_its_highlights(tmp_path, curve, transfer):
    signal = curve(np.r_[203 * (COLOURS / 255) ** 2.4 @ BT709_TO_BT2020.T, [[203] * 3, [600] * 3]])
    luma = signal @ LUMINANCE
    planes = [64 + 876 * luma, 512 + 896 * (signal[:, 2] - luma) / 1.8814, 512 + 896 * (signal[:, 0] - luma) / 1.4746]
    frame = av.VideoFrame(32 * len(signal), 32, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(np.tile(np.repeat(values.round().astype(np.uint16), 32), (32, 1)).tobytes())
    with av.open(tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 5, {"qp": "0"}, width=frame.width, height=32, pix_fmt="yuv444p10le")
        codec = stream.codec_context
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, 9, 9  # 9 is BT.2020
        frame.colorspace = 9
        container.mux([*stream.encode(frame), *stream.encode()])
    [picture] = read_frames(Blob(str(tmp_path / "clip.mp4")), [0.0])
    *seen, white, highlight = np.asarray(picture)[16, 16::32].astype(int)
    np.testing.assert_allclose(seen, COLOURS, atol=8)
    assert 235 < white[0] < highlight[0]
