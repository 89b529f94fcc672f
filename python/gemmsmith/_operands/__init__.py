"""Tensors that are made of other tensors: quantized, sparse, joined and packed ones."""
