"""From raw recordings to training utterances: `asrkit segment` and `asrkit label`."""
