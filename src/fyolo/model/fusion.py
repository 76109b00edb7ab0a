"""Which nodes can be fused. The compiler, the torch module and INT8 (where fusion removes a rounding) share this."""

from fyolo.model.activations import ACTIVATIONS
from fyolo.model.graph import Graph
from fyolo.model.ops import Add, Concat, Conv, MaxPool, Requantize


def is_only_output(graph: Graph, index: int) -> bool:
    """Whether node `index` is exactly one output and has no consumer."""
    return not graph.consumers[index] and graph.output_indices.count(index) == 1


def is_dequantized_conv(graph: Graph, index: int) -> bool:
    """Whether node `index` is a convolution whose result is read only as floats, and so needs no rounding in INT8."""
    if not isinstance(graph[index], Conv):
        return False
    consumers = (graph[consumer] for consumer in graph.consumers[index])
    return is_only_output(graph, index) or (
        graph.has_single_consumer(index) and next(consumers) == Requantize((index,), "float32")
    )


def is_output_concat(graph: Graph, index: int) -> bool:
    """Whether node `index` is an output that concatenates convolutions, such as a head's box and class branches."""
    return (
        isinstance(graph[index], Concat)
        and is_only_output(graph, index)
        and all(isinstance(graph[n], Conv) and graph.has_single_consumer(n) for n in graph[index].operands)
    )


def find_fusable_conv(graph: Graph, add: Add) -> int | None:
    """Return the index of the last convolution that only `add` reads, if there is one."""
    convs = (index for index in add.inputs if isinstance(graph[index], Conv) and graph.has_single_consumer(index))
    return max(convs, default=None)


def can_pool_before_activation(graph: Graph, pool: MaxPool) -> bool:
    """Whether the activation of the input of `pool` can run after it instead, on fewer elements."""
    (source,) = pool.inputs
    return graph.has_single_consumer(source) and ACTIVATIONS[graph[source].activation].is_monotonic
