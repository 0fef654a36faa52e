"""asrkit new --teacher: the settings of a small streaming model that learns from a teacher's labels."""

from __future__ import annotations

from pathlib import Path

from asrkit.core.chunk_sizes import DEFAULT_CHUNK_MS
from asrkit.inference.locating import locate_model
from asrkit.recipe.new import suggestions
from asrkit.recipe.new.suggestions import Choice, Facts
from asrkit.recipe.prepare.teacher_labels import Teacher, TeacherLabelConfig

LABELS = "labels"
"""The recipe's folder of labels. It is outside data/, so that a killed `asrkit new` or a deleted data/ loses none."""
DECODING = [[Choice("chunk_ms", DEFAULT_CHUNK_MS, "as a live stream is decoded")]]
"""The settings of decode.py."""
_CPU_HOURS = 24
"""The hours of speech in all epochs together. With speed copies, one core trains on them in a quarter of an hour."""
_FEWEST_EPOCHS = 4


def open_teacher(model: Path | None, recipe: Path, language: str | None) -> Teacher | None:
    return TeacherLabelConfig(model and model.absolute()).open(recipe / LABELS, language)


def choose_labelling(model: Path) -> list[Choice]:
    """Return the settings with which prepare.sh finds the labels again, and labels any audio that is added."""
    location = locate_model(model.absolute())
    assert location
    return [
        Choice("teacher", location.name, "it labels the audio files that have no transcript"),
        Choice("teacher_labels", f"../{LABELS}"),
    ]


def choose_training(facts: Facts, tokens: str) -> list[list[Choice]]:
    """Return the settings of train.py, in paragraphs. A phone runs the model, so it is that of a CPU also on a GPU."""
    model, loss, schedule, *others = suggestions.choose_training(facts._replace(gpu=False), tokens, None)
    if not facts.gpu:  # untranscribed audio is plentiful, so more of it gets fewer epochs
        most = max(_FEWEST_EPOCHS, round(_CPU_HOURS / facts.hours))
        schedule = [
            each._replace(value=min(each.value, most)) if each.key == "num_epochs" else each
            for each in schedule
        ]
    live = [Choice("streaming", True), Choice("pause_prob", 0.15, "live audio has long pauses")]
    return [model, live, loss, schedule, *others]
