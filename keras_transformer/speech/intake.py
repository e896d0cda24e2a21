"""How a model that begins with `LogMel` takes its input: as WAV files, or as samples."""

from typing import Any

from keras_transformer.backend.tensors import Tensor
from keras_transformer.requests.intake import STRINGS, Intake, Spec
from keras_transformer.requests.reading import Arrays, TextReader
from keras_transformer.speech.recordings import are_recordings, as_files
from keras_transformer.speech.wav.samples import Audio, read_samples


class SoundIntake(Intake):
    most_rows = 128  # Each costs a whole window of sound, however short it is.
    rows_at_once = 8

    def given(self, rows: Any, as_text: bool) -> Any:
        return Audio(as_files(rows)) if are_recordings(rows) else super().given(rows, as_text)

    def source_inputs(self, as_ids: bool) -> dict[str, Spec]:
        return {"audio": STRINGS}

    def received(self, inputs: Arrays, as_ids: bool = False) -> Audio:
        return Audio(inputs["audio"])

    def source(self, given: Any, reader: TextReader) -> tuple[Any, Tensor]:
        """Every row counts as long as the limit, since the model reads the silence after it too."""
        if not isinstance(given, Audio):
            return super().source(given, reader)
        ledger, layer = reader.ledger, self.replay.source.front_end
        assert layer is not None
        frames = min(reader.limits.source_tokens, layer.num_frames)
        most = layer.samples_in(frames)
        samples = read_samples(given, layer.sample_rate, most, reader.strings, ledger)
        ledger.size += frames
        samples = ledger.xp.pad(samples, [[0, 0], [0, layer.num_samples - most]])
        return {"source": samples}, ledger.xp.zeros_like(ledger.size) + frames
