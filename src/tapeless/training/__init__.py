"""The main job: training a byte-level language model on text files."""
