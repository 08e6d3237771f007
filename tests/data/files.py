"""Makes the tables, pictures and clips that the data tests read."""

import io
import json
from fractions import Fraction

import av
import numpy as np
from PIL import Image

BITS = 12


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def png(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def numbered_frame(number, width=96, height=64):
    """Its number in binary, as black and white stripes that survive compression and resizing."""
    stripes = (number >> (np.arange(width) * BITS // width)) & 1
    return np.broadcast_to((stripes * 255).astype(np.uint8)[None, :, None], (height, width, 3)).copy()


def frame_numbers(frames):
    centres = ((np.arange(BITS) + 0.5) * frames.shape[2] / BITS).astype(int)
    return ((frames[:, frames.shape[1] // 2, centres, 0] > 127) @ (1 << np.arange(BITS))).tolist()


def write_clip(path, count, fps=10, codec="libx264", milliseconds=None, rotation=0, gop=10, size=(96, 64), mux=None):
    """A clip of numbered frames. `milliseconds` gives each frame's time, for a variable rate."""
    with av.open(str(path), "w", container_options=mux or {}) as container:
        stream = container.add_stream(codec, rate=fps, options={"g": str(gop), "sc_threshold": "0"})
        stream.width, stream.height = size
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number, *size), format="rgb24")
            frame.pts = milliseconds[number] if milliseconds else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
