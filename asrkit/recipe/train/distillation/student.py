"""TEMPORARY re-exports."""
# ruff: noqa

from asrkit.recipe.train.teacher import Student as Student, TeacherOutputs as TeacherOutputs
