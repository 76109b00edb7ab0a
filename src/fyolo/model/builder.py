"""A builder for graphs, so that an architecture is a short function."""

from fyolo.model.activations import ActivationName
from fyolo.model.graph import Graph, Input, Op, Window
from fyolo.model.ops import Add, Concat, Conv, MaxPool, Slice, Upsample


class GraphBuilder:
    """Each method named after an op takes node indices, appends a node and returns its index. The image is 0."""

    def __init__(self, grey: bool = False) -> None:
        image = Input(1 if grey else 3)
        self.nodes: list[Op] = [image]
        self.channels: list[int] = [image.channels]
        self.outputs: dict[str, int] = {}

    @property
    def graph(self) -> Graph:
        return Graph(tuple(self.nodes), dict(self.outputs))

    def append_node(self, node: Op, channels: int | None = None) -> int:
        """Append a node of any op. `channels` defaults to that of its widest operand."""
        self.nodes.append(node)
        self.channels.append(max(self.channels[x] for x in node.operands) if channels is None else channels)
        return len(self.nodes) - 1

    def add_output(self, x: int) -> str:
        """Make node `x` an output, and return its name."""
        name = f"output{len(self.outputs)}"
        self.outputs[name] = x
        return name

    def conv(
        self,
        x: int,
        channels: int,
        size: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        batch_norm: bool = False,
        activation: ActivationName = "linear",
        pad: int | None = None,
        dilation: int = 1,
    ) -> int:
        pad = size // 2 * dilation if pad is None else pad
        window = Window(size, stride, pad, pad, dilation)
        return self.append_node(Conv((x,), channels, window, groups, batch_norm, activation), channels)

    def maxpool(self, x: int, size: int, stride: int, padding: int | None = None) -> int:
        """`padding` is the total of both sides, `size - 1` by default. The larger half is at the bottom and right."""
        padding = size - 1 if padding is None else padding
        return self.append_node(MaxPool((x,), Window(size, stride, padding // 2, padding - padding // 2)))

    def add(self, x: int, y: int, activation: ActivationName = "linear") -> int:
        return self.append_node(Add((x, y), activation))

    def concat(self, *inputs: int) -> int:
        return self.append_node(Concat(inputs), sum(self.channels[x] for x in inputs))

    def slice(self, x: int, start: int, stop: int) -> int:
        return self.append_node(Slice((x,), start, stop), stop - start)

    def upsample(self, x: int, factor: int = 2, like: int | None = None) -> int:
        return self.append_node(Upsample((x,) if like is None else (x, like), factor))
