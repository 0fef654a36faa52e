"""Opening a model: an export, an exp/ folder or a Hugging Face name."""
