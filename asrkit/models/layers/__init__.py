"""The layers that several encoders share."""
