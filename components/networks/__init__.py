"""Encoders, actors, critics and normalisers."""
