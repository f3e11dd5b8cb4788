"""Input data: image discovery, image decoding and label files."""
