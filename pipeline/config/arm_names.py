"""The reserved arm names. They are stored in run directories and seed the cache keys."""

CLEAN = "clean"  # the unperturbed image
NOISE = "noise"  # the random ±ε control
REPEAT = "repeat"  # a second query of the clean image, which detects nondeterminism
