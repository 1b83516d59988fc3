"""LoRA adapters as files: reading them, their stored form, and whether one fits a model. None of it needs torch."""
