"""TorchRL environments and their transforms."""
