"""Writes down what is said in each audio file of a folder, with Whisper. It needs the extra `audio`.

python examples/transcribe_audio.py RECORDINGS OUT
"""

import sys

from transformers import pipeline

import ray_torchsource as rts


def whisper():
    # Whisper hears 30 seconds at a time, and needs its timestamps to go on through a longer recording.
    return pipeline("automatic-speech-recognition", "openai/whisper-tiny", return_timestamps=True)


if __name__ == "__main__":
    recordings = rts.AudioFolder(sys.argv[1], sample_rate=16_000)
    result = rts.predict(whisper, recordings, sys.argv[2])
    print(result.to_pandas()[["key", "pred_text"]])
