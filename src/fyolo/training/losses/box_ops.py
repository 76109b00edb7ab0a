"""Differentiable box geometry: centers, areas, IoU and generalized IoU."""

from torch import Tensor

EPSILON = 1e-9


def to_center_and_size(xyxy: Tensor) -> tuple[Tensor, Tensor]:
    low, high = xyxy.chunk(2, -1)
    return (low + high) / 2, (high - low).clamp(min=EPSILON)


def box_iou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU of boxes, and the area of their union."""
    (low, high), (other_low, other_high) = first.chunk(2, -1), second.chunk(2, -1)
    intersection = compute_area((high.minimum(other_high) - low.maximum(other_low)).clamp(min=0))
    union = compute_area(high - low) + compute_area(other_high - other_low) - intersection + EPSILON
    return intersection / union, union


def generalized_box_iou(boxes: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalized IoU (Rezatofighi et al., 2019), which still has a slope when boxes are apart."""
    iou, union = box_iou(boxes, target)
    (low, high), (other_low, other_high) = boxes.chunk(2, -1), target.chunk(2, -1)
    hull = compute_area(high.maximum(other_high) - low.minimum(other_low)) + EPSILON
    return iou, iou - 1 + union / hull


def compute_area(size: Tensor) -> Tensor:
    width, height = size.unbind(-1)
    return width * height
