"""The eSpeak NG synthesiser, through the library that `espeakng-loader` bundles."""

from __future__ import annotations

import ctypes
from typing import Any

import espeakng_loader
import numpy as np

from asrkit.core.errors import AsrkitError

# The constants of speak_lib.h.
_SYNCHRONOUS = 2
_DO_NOT_EXIT = 0x8000
_UTF8 = 1
_BY_CHARACTER = 1
_PAUSE_AT_END = 0x1000
_RATE = 1
_PITCH = 3
_IPA_WITH_SPACES = 2 | ord(" ") << 8
_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p)


class Synthesizer:
    """The library's state is global, so use one Synthesizer at a time, from one thread."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(espeakng_loader.get_library_path())
        self._library.espeak_TextToPhonemes.restype = ctypes.c_char_p
        self._data = espeakng_loader.get_data_path()
        self.sampling_rate: int = self._library.espeak_Initialize(
            _SYNCHRONOUS, 0, self._data.encode(), _DO_NOT_EXIT
        )
        self._chunks: list[np.ndarray] = []
        self._callback = _Callback(self._collect)
        self._library.espeak_SetSynthCallback(self._callback)

    def _collect(self, samples: Any, count: int, _: Any) -> int:
        if samples and count > 0:
            self._chunks.append(np.ctypeslib.as_array(samples, (count,)).copy())
        return 0

    def _choose(self, voice: str) -> None:
        if self.sampling_rate <= 0 or self._library.espeak_SetVoiceByName(voice.encode()):
            raise AsrkitError(
                f'eSpeak cannot load the voice "{voice}" from {self._data}. '
                "Reinstall espeakng-loader, in an environment with a shorter path if this one is long."
            )

    def speak(self, text: str, voice: str, words_a_minute: int, pitch: int) -> np.ndarray:
        """Return float32 samples. `pitch` runs from 0 to 100."""
        self._choose(voice)
        self._library.espeak_SetParameter(_RATE, words_a_minute, 0)
        self._library.espeak_SetParameter(_PITCH, pitch, 0)
        self._chunks = [np.empty(0, np.int16)]
        data = text.encode()
        size = ctypes.c_size_t(len(data) + 1)
        self._library.espeak_Synth(data, size, 0, _BY_CHARACTER, 0, _UTF8 | _PAUSE_AT_END, None, None)
        return np.concatenate(self._chunks).astype(np.float32) / 2**15

    def phones(self, word: str, voice: str) -> list[str]:
        """Return how `voice` says `word`, in IPA without stress marks."""
        self._choose(voice)
        text = ctypes.c_char_p(word.encode())
        spelt = self._library.espeak_TextToPhonemes(ctypes.byref(text), _UTF8, _IPA_WITH_SPACES).decode()
        return spelt.replace("ˈ", "").replace("ˌ", "").split()
