"""Arrays in, arrays out: decoding, transforms, windows and the inverse transform."""
