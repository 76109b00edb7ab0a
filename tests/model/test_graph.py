import pytest

from fyolo.errors import ModelError
from fyolo.model.graph import Graph, Input, NodeError, Window
from fyolo.model.ops import Add, Concat, Conv, MaxPool, Mul, Requantize, Slice, Upsample

# On a 7x10 image these are 7x10x3 and 4x5x8.
STEM = (Input(), Conv((0,), 8, Window(3, 2, 1, 1)))


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        (Conv((0,), 5, Window(3)), (5, 8, 5)),
        (Conv((0,), 6, Window(2, 1, 1, 1), groups=3), (8, 11, 6)),
        (MaxPool((0,), Window(2, 2, 0, 1)), (4, 5, 3)),
        (MaxPool((0,), Window(2, 2)), (3, 5, 3)),
        (Add((1, 1)), (4, 5, 8)),
        (Mul((1, 1)), (4, 5, 8)),
        (Concat((1, 1, 1)), (4, 5, 24)),
        (Slice((1,), 2, 5), (4, 5, 3)),
        (Upsample((1,), 3), (12, 15, 8)),
        (Upsample((1, 0)), (7, 10, 8)),
    ],
)
def test_infer_shapes(node, shape):
    assert Graph((*STEM, node), {}).infer_shapes((7, 10))[2] == shape


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Input(), "only the first"),
        (Conv((2,), 4), "does not precede"),
        (Conv((-1,), 4), "does not precede"),
        (Conv((1,), 0), "from 1 to 16,384"),
        (Conv((1,), 6, groups=4), "groups"),
        (Conv((1,), 6, groups=0), "groups"),
        (Conv((1,), 4, Window(5)), "output is empty"),
        (Conv((1,), 4, Window(0)), "size"),
        (MaxPool((1,), Window(2, 0)), "stride"),
        (MaxPool((1,), Window(2, 1, 2, 0)), "padding"),
        (MaxPool((1,), Window(2, 1, 0, -1)), "padding"),
        (Add((0, 1)), "unequal shapes"),
        (Mul((0, 1)), "cannot broadcast"),
        (Concat((0, 1)), "unequal sizes"),
        (Concat(()), "sizes"),
        (Slice((1,), 4, 9), "of its 8 channels"),
        (Slice((1,), 4, 4), "channels"),
        (Upsample((1,), 0), "factor"),
        (Upsample((1, 0), 1), "cannot be cropped"),
    ],
)
def test_an_invalid_node_is_named(node, message):
    with pytest.raises(NodeError, match=message) as caught:
        Graph((*STEM, node), {}).infer_shapes((7, 10))
    assert caught.value.index == 2


@pytest.mark.parametrize(
    ("graph", "imgsz", "message"),
    [
        ((), (8, 8), "start with its input"),
        (STEM[1:], (8, 8), "start with its input"),
        (STEM, (0, 8), "each dimension"),
        (STEM, (8, 4097), "each dimension"),
        (STEM + STEM[1:] * 2000, (8, 8), "limit is 2,000"),
        ((Input(), Conv((0,), 17)), (4096, 4096), "exceeds the limit"),
    ],
)
def test_invalid_graphs_are_rejected(graph, imgsz, message):
    with pytest.raises(ModelError, match=message):
        Graph(graph, {}).infer_shapes(imgsz)


def test_an_input_that_only_sets_the_size_is_not_an_operand():
    assert (Upsample((4, 2)).operands, Add((4, 2)).operands) == ((4,), (4, 2))


def test_consumers_exclude_dead_nodes_and_count_repeated_reads():
    graph = Graph((*STEM, Conv((1,), 4), Add((1, 1))), {"sum": 3})
    assert (graph.consumers, graph.live_indices) == ({0: [1], 1: [3, 3], 3: []}, [0, 1, 3])
    assert [graph.has_single_consumer(index) for index in graph.live_indices] == [True, False, False]


def test_only_requantize_changes_the_dtype():
    nodes = (*STEM, Requantize((1,), "float32"), Conv((2,), 8), Requantize((3,)), Add((1, 4)))
    assert Graph(nodes, {}).dtypes == ("uint8", "uint8", "float32", "float32", "uint8", "uint8")
    with pytest.raises(NodeError, match=r"node 6 \(add\): .*different dtypes"):
        _ = Graph((*nodes, Add((1, 3))), {}).dtypes
