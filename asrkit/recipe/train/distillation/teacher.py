"""TEMPORARY re-exports."""
# ruff: noqa

from asrkit.recipe.train.teacher import TeacherConfig as TeacherConfig
