"""The layouts of toolkits and of published corpora that are not tables."""
