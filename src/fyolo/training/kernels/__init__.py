"""Generated float32 CPU kernels for the layers that torch trains slowly: pointwise, depthwise and batch norm.

Each kernel is compiled for one shape on first use. Results do not depend on the thread count.
"""
