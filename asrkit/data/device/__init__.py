"""Noise, features and augmentation for a whole batch on the device that trains.

A loader's worker reads the audio and makes every random draw. What is left is arithmetic, which gives what
the host's path gives, to rounding. Nothing here waits for the device.
"""
