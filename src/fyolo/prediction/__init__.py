"""The implementation of `fyolo predict`: the image pipeline and the output writers."""
