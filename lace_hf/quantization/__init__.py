"""The layer-wise residual loop, its options and its codebooks."""
