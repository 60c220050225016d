"""Importing this registers every rule. Each of these modules holds those for one kind of call."""

from fedsim.engine.stacked import attention, convolution, norms, pointwise, products, recurrent, shapes

__all__ = ["attention", "convolution", "norms", "pointwise", "products", "recurrent", "shapes"]
