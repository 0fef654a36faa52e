"""The parts from which train.py assembles speech recognition as a task for the trainer."""
