"""The quantizer, its options and its codebooks. `losses` and `averages` hold what training adds to them."""
