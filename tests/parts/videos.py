"""Small videos, written and read by PyAV with none of segserve's code."""

import io
from fractions import Fraction

import av
import numpy as np

RED = (200, 40, 60)
MILLISECOND = Fraction(1, 1000)


def scene(index=0, width=96, height=64):
    """Red, with a white square at the top left and a green bar that moves to the right."""
    picture = np.full((height, width, 3), RED, np.uint8)
    picture[:16, :16] = 255
    left = 8 * index % (width - 16)
    picture[height - 16 :, left : left + 16] = (30, 190, 50)
    return picture


def write(path, pictures=None, codec="libx264", pixels="yuv420p", times=None, **more):
    """`times` are in milliseconds. `sound` names a codec, and `tags` are the encoder's attributes."""
    pictures = [scene(index) for index in range(6)] if pictures is None else pictures
    times = times or range(0, 40 * len(pictures), 40)
    tags = more.get("tags", {})
    with av.open(str(path), "w", options=more.get("muxing")) as file:
        stream = file.add_stream(codec, 25, more.get("options"))
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = pixels
        if path.suffix != ".avi":
            stream.codec_context.time_base = MILLISECOND
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if "turn" in more:
            stream.set_display_rotation(*more["turn"])
        if "sound" in more:
            add_tone(file, more["sound"], more.get("seconds", times[-1] / 1000 + 0.04))
        for picture, time in zip(pictures, times, strict=True):
            layout = "rgba" if picture.shape[2] == 4 else "rgb24"
            frame = av.VideoFrame.from_ndarray(
                picture, "rgb48le" if picture.itemsize == 2 else layout
            )
            matrix = {1: "ITU709", 9: "BT2020"}.get(tags.get("colorspace"))
            frame = frame.reformat(
                format=pixels, dst_colorspace=matrix, dst_color_range=tags.get("color_range")
            )
            frame.pts, frame.time_base = time, MILLISECOND
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def add_tone(file, codec, seconds):
    """Silence for a tenth of a second, and then 440 Hz."""
    stream = file.add_stream(codec, 48_000, layout="mono")
    moments = np.arange(int(48_000 * seconds)) / 48_000
    wave = 0.5 * np.sin(2 * np.pi * 440 * moments) * (moments >= 0.1)
    samples = av.AudioFrame.from_ndarray(wave.astype(np.float32)[None], "flt", "mono")
    samples.sample_rate, samples.pts = 48_000, 0
    file.mux([*stream.encode(samples), *stream.encode(None)])


def opened(video):
    return av.open(io.BytesIO(video) if isinstance(video, bytes) else str(video))


def read(video, layout="rgb24"):
    """The times in milliseconds, and the pictures."""
    with opened(video) as file:
        stream = file.streams.video[0]
        decoder = stream.codec_context
        if decoder.name == "vp9" and layout == "rgba":
            decoder = av.CodecContext.create("libvpx-vp9", "r")
        frames = [frame for packet in file.demux(stream) for frame in decoder.decode(packet)]
        times = [round(frame.pts * stream.time_base * 1000) for frame in frames]
        return times, [frame.to_ndarray(format=layout) for frame in frames]


def tone_in(video):
    """When the sound starts and ends, in seconds."""
    with opened(video) as file:
        loud = []
        for samples in file.decode(audio=0):
            wave = np.abs(samples.to_ndarray()[0].astype(float))
            level = 0.2 * (1 if "flt" in samples.format.name else 32768)
            loud += list(samples.time + np.flatnonzero(wave > level) / samples.sample_rate)
    return loud[0], loud[-1]


def growing(path):
    """An MPEG-TS whose frames become larger after the first forty."""
    small = write(path, [scene(index) for index in range(40)]).read_bytes()
    large = write(path, [scene(0, 128, 96)] * 3, times=[1600, 1640, 1680]).read_bytes()
    # Each stream's packets are numbered, and a jump would count as damage.
    packets = np.frombuffer(bytearray(small + large), np.uint8).reshape(-1, 188)
    streams = (packets[:, 1].astype(int) & 0x1F) << 8 | packets[:, 2]
    for stream in set(streams):
        own = streams == stream
        packets[own, 3] = packets[own, 3] & 0xF0 | np.arange(own.sum()) % 16
    path.write_bytes(packets.tobytes())
    return path
