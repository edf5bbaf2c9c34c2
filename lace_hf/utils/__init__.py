"""Small helpers that know nothing of LACE."""
