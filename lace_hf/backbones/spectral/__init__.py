"""The bundled codecs' backbone, which works on the magnitudes of a spectrogram."""
