"""Collectors, replay storages and samplers."""
