"""Batched environments, and collection from them."""
