"""Folding inside transformers' models, and the proofs that a model keeps rows apart."""
