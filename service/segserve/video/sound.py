"""A video's sound, carried over to its result."""

from collections.abc import Iterator
from fractions import Fraction

import av
from av.container import OutputContainer

from segserve.errors import UnsupportedImage
from segserve.video.containers import damaged
from segserve.video.formats import VideoFormat
from segserve.video.reading import VideoReader

_ENCODERS = {"aac": "aac", "opus": "libopus"}
_SAMPLE_RATE = 48_000  # Both encoders take this rate.
_LAYOUTS = {1: "mono", 6: "5.1", 8: "7.1"}
_BITS_A_CHANNEL = 80_000
_PRIMING_PACKETS = 3


class Sound:
    """Every track that FFmpeg can read. It is read apart from the frames, and so never piles up."""

    def __init__(self, reader: VideoReader, output: OutputContainer, form: VideoFormat) -> None:
        container = reader.open_container()
        # An iPhone adds a spatial track that only Apple reads, beside the usual one.
        tracks = [track for track in container.streams.audio if _is_readable(track)]
        if container.streams.audio and not tracks:
            raise UnsupportedImage(
                "the video's sound is in a codec that segserve lacks; export it as AAC"
            )
        self._output = output
        self._start = reader.start
        self._drops_priming = form.container in ("matroska", "webm")
        self._copies: dict[int, av.AudioStream] = {}
        self._encoders: dict[int, av.AudioStream] = {}
        for track in tracks:
            if _can_copy(track, form):
                stream = output.add_stream_from_template(track, opaque=True)
                self._copies[track.index] = stream
            else:
                stream = _add_encoder(output, form.sound_codecs[0], track.channels)
                self._encoders[track.index] = stream
            if track.language:
                stream.metadata["language"] = track.language
        self._packets: Iterator[av.Packet[av.AudioStream]] = iter(())
        if tracks:
            self._packets = container.demux(tuple(tracks))
        self._time = Fraction(-1)
        self._last: dict[int, tuple[int, int]] = {}
        """The start and the end of each track's last packet."""

    def write_next(self, until: Fraction | float) -> bool:
        """Write one packet, unless the sound has reached this time or its end. Says if it did."""
        packet = next(self._packets, None) if self._time < until else None
        if packet is None:
            return False
        if self._is_cut_out(packet):
            return True
        if packet.size:
            self._place(packet)
        index = packet.stream.index
        if index in self._encoders:
            self._convert(packet, self._encoders[index])
        elif packet.size and not (self._drops_priming and self._time < 0):
            # Matroska has no times before 0, and would move the frames to make room.
            packet.stream = self._copies[index]
            self._output.mux(packet)
        return True

    def _is_cut_out(self, packet: "av.Packet[av.AudioStream]") -> bool:
        """An edit list leaves what it cuts in the file. Only the packets that prime a decoder stay."""
        if not packet.is_discard:
            return False
        ticks = packet.pts or 0
        last = self._last.get(packet.stream_index)
        is_at_start = -_PRIMING_PACKETS * (packet.duration or 0) <= ticks < 0
        return not is_at_start or (last is not None and ticks <= last[0])

    def _place(self, packet: "av.Packet[av.AudioStream]") -> None:
        """Time a packet from the video's start. Where the clock jumps back, it follows the last one."""
        assert packet.time_base
        last = self._last.get(packet.stream_index)
        ticks = (packet.pts or 0) - round(self._start / packet.time_base)
        if last and ticks <= last[0]:
            ticks = last[1]
        self._last[packet.stream_index] = ticks, ticks + (packet.duration or 1)
        packet.pts = packet.dts = ticks
        self._time = ticks * packet.time_base

    def _convert(self, packet: "av.Packet[av.AudioStream]", encoder: av.AudioStream) -> None:
        try:
            for samples in packet.decode():
                if not (self._drops_priming and (samples.pts or 0) < 0):
                    self._output.mux(encoder.encode(samples))
        except (av.InvalidDataError, ValueError):
            raise damaged("its sound cannot be decoded") from None
        if not packet.size:  # An empty packet ends a track.
            self._output.mux(encoder.encode(None))


def _is_readable(track: av.AudioStream) -> bool:
    return track.codec_context is not None and bool(track.codec_context.sample_rate)


def _can_copy(track: av.AudioStream, form: VideoFormat) -> bool:
    name = track.codec_context.codec.canonical_name
    # A broadcast's AAC lacks the header that the other containers need before its first packet.
    return name in form.sound_codecs and (name != "aac" or bool(track.codec_context.extradata))


def _add_encoder(output: OutputContainer, codec: str, channels: int) -> av.AudioStream:
    stream = output.add_stream(
        _ENCODERS[codec], _SAMPLE_RATE, layout=_LAYOUTS.get(channels, "stereo")
    )
    assert isinstance(stream, av.AudioStream)
    stream.bit_rate = _BITS_A_CHANNEL * stream.channels
    return stream
