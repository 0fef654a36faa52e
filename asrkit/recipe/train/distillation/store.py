"""TEMPORARY re-exports."""
# ruff: noqa

from typing import Any
from asrkit.recipe.train import teacher


class TeacherStore(teacher.TeacherStore):
    def __init__(self, *arguments: Any, fill: bool = True) -> None:
        super().__init__(*arguments)
        if fill:
            teacher.TeacherStore.fill(self)
