"""Observers of a run: the console, TensorBoard, W&B, MLflow and plots."""
