"""The timed text of one long recording: subtitles and TextGrids."""
